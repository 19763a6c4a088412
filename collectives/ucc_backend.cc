#include "collectives/ucc_backend.h"

#include <ucc/api/ucc.h>

#include <cstdlib>
#include <cstring>
#include <numeric>
#include <thread>
#include <tuple>

#include "absl/base/no_destructor.h"
#include "absl/synchronization/notification.h"
#include "common/os/stalled_connections.h"
#include "common/status.h"

namespace rankherd {
namespace {

constexpr absl::Duration kStallCheckPeriod = absl::Milliseconds(50);

// Converts UCC's status. Most errors become UNAVAILABLE, because their likeliest cause is a peer's
// death, and that death is then the error to report.
absl::Status UccStatus(ucc_status_t status, std::string_view call) {
  if (status >= UCC_OK) return absl::OkStatus();
  if (status == UCC_ERR_NO_MEMORY)
    return ToStatus(
        MakeError(v1::Error::OUT_OF_MEMORY, absl::StrCat(call, " could not allocate memory")));
  return ToStatus(MakeError(v1::Error::NETWORK_FAULT,
                            absl::StrCat(call, " failed: ", ucc_status_string(status)),
                            "Check that the nodes reach each other; UCX_LOG_LEVEL=info under `env` "
                            "logs the transports."),
                  absl::StatusCode::kUnavailable);
}

absl::StatusOr<ucc_lib_h> OpenUccLibrary() {
  // Only the UCP transport is needed, because UCC's other transports are for device memory.
  setenv("UCC_TLS", "ucp", /*overwrite=*/0);
  // A context that teams join one by one asks UCX to detect failed peers. UCX's shared-memory
  // transports support that only if these variables are set.
  setenv("UCX_SYSV_ERROR_HANDLING", "y", /*overwrite=*/0);
  setenv("UCX_POSIX_ERROR_HANDLING", "y", /*overwrite=*/0);
  ucc_lib_config_h library_config = nullptr;
  RH_TRY(UccStatus(ucc_lib_config_read(nullptr, nullptr, &library_config), "ucc_lib_config_read"));
  ucc_lib_params_t library_params = {};
  library_params.mask = UCC_LIB_PARAM_FIELD_THREAD_MODE;
  library_params.thread_mode = UCC_THREAD_MULTIPLE;  // The watchdog's thread polls UCC too.
  ucc_lib_h library = nullptr;
  const ucc_status_t initialized = ucc_init(&library_params, library_config, &library);
  ucc_lib_config_release(library_config);
  RH_TRY(UccStatus(initialized, "ucc_init"));
  return library;
}

absl::StatusOr<ucc_context_h> CreateUccContext() {
  static const absl::NoDestructor<absl::StatusOr<ucc_lib_h>> opened(OpenUccLibrary());
  RH_ASSIGN(ucc_lib_h library, *opened);

  ucc_context_config_h config = nullptr;
  RH_TRY(UccStatus(ucc_context_config_read(library, nullptr, &config), "ucc_context_config_read"));
  const ucc_context_params_t params = {};
  ucc_context_h context = nullptr;
  const ucc_status_t created = ucc_context_create(library, &params, config, &context);
  ucc_context_config_release(config);
  RH_TRY(UccStatus(created, "ucc_context_create"));
  return context;
}

// The process has a single context, so that waiting in any group advances the collectives of all
// groups.
ucc_context_h ucc_context = nullptr;

absl::StatusOr<ucc_context_h> UccContext() {
  if (ucc_context == nullptr) {
    RH_ASSIGN(ucc_context, CreateUccContext());
  }
  return ucc_context;
}

ucc_coll_buffer_info_t AsBytes(const at::Tensor& tensor) {
  return {tensor.data_ptr(), tensor.nbytes(), UCC_DT_UINT8, UCC_MEMORY_TYPE_HOST};
}

ucc_coll_buffer_info_t AsNumbers(const at::Tensor& tensor) {
  const at::ScalarType type = tensor.scalar_type();
  const ucc_datatype_t ucc_type = type == at::kFloat      ? UCC_DT_FLOAT32
                                  : type == at::kDouble   ? UCC_DT_FLOAT64
                                  : type == at::kBFloat16 ? UCC_DT_BFLOAT16
                                  : type == at::kInt      ? UCC_DT_INT32
                                                          : UCC_DT_INT64;
  return {tensor.data_ptr(), static_cast<ucc_count_t>(tensor.numel()), ucc_type,
          UCC_MEMORY_TYPE_HOST};
}

// UccOperands owns all the memory that UCC reads or writes while a collective runs.
struct UccOperands {
  struct Parts {
    explicit Parts(const std::vector<int64_t>& bytes)
        : counts(bytes.begin(), bytes.end()), offsets(bytes.size()) {
      std::exclusive_scan(counts.begin(), counts.end(), offsets.begin(), uint64_t{0});
    }

    ucc_coll_buffer_info_v_t Of(const at::Tensor& tensor) {
      return {tensor.data_ptr(), counts.data(), offsets.data(), UCC_DT_UINT8, UCC_MEMORY_TYPE_HOST};
    }

    std::vector<uint64_t> counts;
    std::vector<uint64_t> offsets;
  };

  explicit UccOperands(const Collective& collective)
      : collective(collective), sent(collective.send_bytes), received(collective.receive_bytes) {}

  Collective collective;
  Parts sent;
  Parts received;
};

std::vector<std::unique_ptr<UccOperands>>& AbandonedOperands() {
  static absl::NoDestructor<std::vector<std::unique_ptr<UccOperands>>> abandoned;
  return *abandoned;
}

ucc_coll_args_t UccArguments(UccOperands& operands, int rank) {
  const Collective& collective = operands.collective;
  ucc_coll_args_t args = {};
  args.mask = UCC_COLL_ARGS_FIELD_FLAGS;
  args.op = collective.reduction == Reduction::kSum   ? UCC_OP_SUM
            : collective.reduction == Reduction::kMax ? UCC_OP_MAX
                                                      : UCC_OP_MIN;
  switch (collective.operation) {
    case Operation::kAllReduce:
      args.coll_type = UCC_COLL_TYPE_ALLREDUCE;
      args.flags = UCC_COLL_ARGS_FLAG_IN_PLACE;
      args.src.info = args.dst.info = AsNumbers(collective.output);
      break;
    case Operation::kAllGather:
      args.coll_type = UCC_COLL_TYPE_ALLGATHER;
      args.src.info = AsBytes(collective.input);
      args.dst.info = AsBytes(collective.output);
      break;
    case Operation::kReduceScatter:
      args.coll_type = UCC_COLL_TYPE_REDUCE_SCATTER;
      args.src.info = AsNumbers(collective.input);
      args.dst.info = AsNumbers(collective.output);
      break;
    case Operation::kAllToAll:
      args.coll_type = UCC_COLL_TYPE_ALLTOALLV;
      args.flags = UCC_COLL_ARGS_FLAG_COUNT_64BIT | UCC_COLL_ARGS_FLAG_DISPLACEMENTS_64BIT;
      args.src.info_v = operands.sent.Of(collective.input);
      args.dst.info_v = operands.received.Of(collective.output);
      break;
    case Operation::kBroadcast:
      args.coll_type = UCC_COLL_TYPE_BCAST;
      args.root = collective.peer;
      args.src.info = AsBytes(collective.input);
      break;
    case Operation::kSend:
    case Operation::kReceive: {
      // UCC has no send operation, so a send is a broadcast within an active set of two ranks.
      const bool sending = collective.operation == Operation::kSend;
      const int from = sending ? rank : collective.peer;
      const int to = sending ? collective.peer : rank;
      args.coll_type = UCC_COLL_TYPE_BCAST;
      args.mask |= UCC_COLL_ARGS_FIELD_ACTIVE_SET | UCC_COLL_ARGS_FIELD_TAG;
      args.tag = collective.tag;
      args.root = from;
      args.active_set = {static_cast<uint64_t>(from), to - from, 2};
      args.src.info = AsBytes(collective.input);
      break;
    }
    case Operation::kBarrier:
    case Operation::kGraph:  // Only NCCL is given one.
      args.coll_type = UCC_COLL_TYPE_BARRIER;
      break;
  }
  return args;
}

class UccTransfer final : public Transfer {
 public:
  UccTransfer(ucc_coll_req_h request, std::unique_ptr<UccOperands> operands)
      : request_(request), operands_(std::move(operands)) {}

  ~UccTransfer() override {
    if (ucc_collective_test(request_) == UCC_OK) {
      ucc_collective_finalize(request_);
    } else {
      // UCC cannot cancel a collective, and a late peer may still write to its buffers. So they are
      // kept until CloseUcc().
      AbandonedOperands().push_back(std::move(operands_));
    }
  }

  absl::StatusOr<bool> Test() override {
    ucc_context_progress(ucc_context);
    const ucc_status_t status = ucc_collective_test(request_);
    RH_TRY(UccStatus(status, "a UCC collective"));
    return status == UCC_OK;
  }

 private:
  ucc_coll_req_h request_;
  std::unique_ptr<UccOperands> operands_;
};

class UccBackend final : public Backend {
 public:
  explicit UccBackend(int rank) : rank_(rank) {}

  ~UccBackend() override {
    // After an abort the team is not destroyed, because an abandoned collective still points at it.
    if (!connected_ || aborted()) return;
    while (ucc_team_destroy(team_) == UCC_INPROGRESS) ucc_context_progress(ucc_context);
  }

  absl::Status Connect(Rendezvous& group, bool for_guards) {
    RH_ASSIGN(ucc_context_h context, UccContext());
    group_ = &group;
    ucc_team_params_t params = {};
    params.mask =
        UCC_TEAM_PARAM_FIELD_EP | UCC_TEAM_PARAM_FIELD_EP_RANGE | UCC_TEAM_PARAM_FIELD_OOB;
    params.ep = rank_;
    params.ep_range = UCC_COLLECTIVE_EP_RANGE_CONTIG;
    params.oob.allgather = &UccBackend::GatherOutOfBand;
    params.oob.req_test = params.oob.req_free = [](void* /*request*/) { return UCC_OK; };
    params.oob.coll_info = this;
    params.oob.n_oob_eps = group.size();
    params.oob.oob_ep = rank_;
    RH_TRY(UccStatus(ucc_team_create_post(&context, 1, &params, &team_), "ucc_team_create_post"));
    RH_TRY(Poll([&]() -> absl::StatusOr<bool> {
      ucc_context_progress(context);
      const ucc_status_t status = ucc_team_create_test(team_);
      RH_TRY(relay_status_);
      RH_TRY(UccStatus(status, "ucc_team_create"));
      return status == UCC_OK;
    }));
    RH_TRY(for_guards ? VerifyAllReduce(group.size()) : VerifyAllConnections(group.size()));
    connected_ = true;
    return absl::OkStatus();
  }

  absl::StatusOr<std::unique_ptr<Transfer>> Start(const Collective& collective) override {
    auto operands = std::make_unique<UccOperands>(collective);
    ucc_coll_args_t args = UccArguments(*operands, rank_);
    ucc_coll_req_h request = nullptr;
    RH_TRY(UccStatus(ucc_collective_init(&args, &request, team_), "ucc_collective_init"));
    auto transfer = std::make_unique<UccTransfer>(request, std::move(operands));
    RH_TRY(UccStatus(ucc_collective_post(request), "ucc_collective_post"));
    return transfer;
  }

 private:
  // UCC connects to a peer on first use, and may report that collective as done even if the
  // connection failed. So this all-to-all makes every connection up front, and checks the data that
  // arrives over each.
  absl::Status VerifyAllConnections(int size) {
    const std::vector<int64_t> bytes(size, sizeof(int32_t));
    const at::Tensor heard = at::full({size}, -1, at::kInt);
    RH_ASSIGN(const auto transfer, Start({.operation = Operation::kAllToAll,
                                          .input = at::full({size}, rank_, at::kInt),
                                          .output = heard,
                                          .send_bytes = bytes,
                                          .receive_bytes = bytes}));
    RH_TRY(Poll([&] { return transfer->Test(); }));
    for (int peer = 0; peer < size; ++peer) {
      if (heard.const_data_ptr<int32_t>()[peer] == peer) continue;
      return UccStatus(UCC_ERR_NO_RESOURCE, absl::StrCat("reaching rank ", peer));
    }
    return absl::OkStatus();
  }

  // Makes and checks only the few connections that an all-reduce needs. That is enough for the
  // guards of a group's collectives, which are all-reduces.
  absl::Status VerifyAllReduce(int size) {
    const at::Tensor count = at::ones({1}, at::kLong);
    RH_ASSIGN(const auto transfer, Start({Operation::kAllReduce, count, count}));
    RH_TRY(Poll([&] { return transfer->Test(); }));
    return UccStatus(count.item<int64_t>() == size ? UCC_OK : UCC_ERR_NO_RESOURCE,
                     "reaching all ranks");
  }

  // This is UCC's out-of-band all-gather, which it calls only while the team is being created. The
  // all-gather is complete when this returns.
  static ucc_status_t GatherOutOfBand(void* mine, void* all, size_t size, void* self,
                                      void** request) {
    auto& backend = *static_cast<UccBackend*>(self);
    const auto gathered = backend.group_->AllGather({static_cast<const char*>(mine), size});
    backend.relay_status_ = gathered.status();
    if (!gathered.ok()) return UCC_ERR_NO_MESSAGE;
    for (size_t rank = 0; rank < gathered->size(); ++rank) {
      if ((*gathered)[rank].copy(static_cast<char*>(all) + rank * size, size) != size)
        return UCC_ERR_INVALID_PARAM;
    }
    *request = self;
    return UCC_OK;
  }

  const int rank_;
  Rendezvous* group_ = nullptr;
  absl::Status relay_status_;
  ucc_team_h team_ = nullptr;
  bool connected_ = false;
};

}  // namespace

void CloseUcc() {
  if (ucc_context != nullptr) {
    // UCC waits for each peer to confirm what it was sent, and offers no way to give up on one.
    absl::Notification closed;
    const std::jthread cutter([&closed] {
      while (!closed.WaitForNotificationWithTimeout(kStallCheckPeriod)) ResetStalledConnections();
    });
    ucc_context_destroy(std::exchange(ucc_context, nullptr));
    closed.Notify();
  }
  AbandonedOperands().clear();
}

absl::StatusOr<std::unique_ptr<Backend>> ConnectUcc(Rendezvous& group) {
  auto backend = std::make_unique<UccBackend>(group.rank());
  RH_TRY(backend->Connect(group, /*for_guards=*/false));
  return backend;
}

absl::StatusOr<std::unique_ptr<Backend>> ConnectUccForGuards(Rendezvous& group) {
  auto backend = std::make_unique<UccBackend>(group.rank());
  RH_TRY(backend->Connect(group, /*for_guards=*/true));
  return backend;
}

}  // namespace rankherd
