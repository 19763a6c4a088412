#include "bench/echo.h"
#include "rankherd/actor.h"

namespace rankherd {
namespace {

class EchoActor final : public Actor {
 public:
  static absl::StatusOr<std::unique_ptr<EchoActor>> Create(ActorContext& /*context*/,
                                                           const Echo::Config& /*config*/) {
    return std::make_unique<EchoActor>();
  }

  absl::StatusOr<Echo::Number> Return(const Echo::Number& number) { return number; }
};

}  // namespace
}  // namespace rankherd

int main() {
  rankherd::ActorRegistry registry;
  registry.Add<rankherd::Echo>(&rankherd::EchoActor::Create)
      .On(rankherd::Echo::kEcho, &rankherd::EchoActor::Return);
  return rankherd::RunWorker(registry);
}
