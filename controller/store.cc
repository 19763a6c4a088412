#include "controller/store.h"

#include <fcntl.h>
#include <sqlite3.h>

#include <type_traits>

#include "absl/strings/str_format.h"
#include "common/file.h"
#include "common/status.h"

namespace rankherd {
namespace {

// The SQLite application_id of the database, which is "rkhd" in ASCII.
constexpr int kApplicationId = 0x726b6864;

// Each record is a serialized message from proto/rankherd/stored/controller.proto, or a serialized
// wire.Submission.
constexpr std::string_view kSchema = R"(
  BEGIN;
  CREATE TABLE facts (key TEXT PRIMARY KEY, value TEXT NOT NULL);
  CREATE TABLE nodes (key TEXT PRIMARY KEY, record BLOB NOT NULL);
  CREATE TABLE jobs (key INTEGER PRIMARY KEY, record BLOB NOT NULL);
  CREATE TABLE parts (key TEXT PRIMARY KEY, record BLOB NOT NULL);
  CREATE TABLE submissions (key INTEGER PRIMARY KEY, record BLOB NOT NULL);
  PRAGMA application_id = %d;
  PRAGMA user_version = %d;
  COMMIT;)";

// The first write upgrades a database, so one that cannot be loaded is left as it is. That write
// also splits the jobs into their parts; see Restore() in controller/core/records.cc.
constexpr const char* kUpgradeFromFormat1 = R"(
  CREATE TABLE parts (key TEXT PRIMARY KEY, record BLOB NOT NULL);
  PRAGMA user_version = 2;)";

struct Blob {
  std::string_view bytes;
};

}  // namespace

class Store::Statement {
 public:
  // If the statement cannot be prepared, the first call to Next() returns the error.
  Statement(const Store& store, const std::string& sql) : store_(store) {
    sqlite3_prepare_v2(store.database_.get(), sql.c_str(), -1, &statement_, nullptr);
  }
  Statement(const Statement&) = delete;
  ~Statement() { sqlite3_finalize(statement_); }

  // Resets the statement and binds `values`, which must stay alive until the last call to Next().
  template <class... Values>
  Statement& With(const Values&... values) {
    if (statement_ == nullptr) return *this;
    sqlite3_reset(statement_);
    int index = 0;
    (Bind(++index, values), ...);
    return *this;
  }

  // Steps the statement, and returns whether it produced a row.
  absl::StatusOr<bool> Next() {
    const int result = statement_ == nullptr ? SQLITE_ERROR : sqlite3_step(statement_);
    if (result != SQLITE_ROW && result != SQLITE_DONE) return store_.Failure();
    return result == SQLITE_ROW;
  }

  template <class T>
  T Column(int index) const {
    if constexpr (std::is_integral_v<T>) {
      return sqlite3_column_int64(statement_, index);
    } else {
      const auto* data = static_cast<const char*>(sqlite3_column_blob(statement_, index));
      return T(data, data + sqlite3_column_bytes(statement_, index));
    }
  }

 private:
  void Bind(int index, int64_t number) { sqlite3_bind_int64(statement_, index, number); }
  void Bind(int index, std::string_view text) {
    sqlite3_bind_text64(statement_, index, text.data(), text.size(), SQLITE_STATIC, SQLITE_UTF8);
  }
  void Bind(int index, Blob blob) {
    sqlite3_bind_blob64(statement_, index, blob.bytes.data(), blob.bytes.size(), SQLITE_STATIC);
  }

  const Store& store_;
  sqlite3_stmt* statement_ = nullptr;
};

Store::Store(fs::path path, sqlite3* database)
    : path_(std::move(path)), database_(database, sqlite3_close) {}

absl::StatusOr<Store> Store::Open(const fs::path& path) {
  // The database holds users' code and settings, so only its owner may read it. SQLite gives its
  // WAL and shared-memory files the same mode.
  RH_TRY(File::Open(path, O_RDWR | O_CREAT, 0600));
  sqlite3* database = nullptr;
  const int opened =
      sqlite3_open_v2(fs::absolute(path).c_str(), &database, SQLITE_OPEN_READWRITE, nullptr);
  Store store(path, database);
  if (opened != SQLITE_OK) return store.Failure();
  sqlite3_busy_timeout(database, 1000);  // A backup may be holding a lock on the database.
  RH_TRY(store.CheckFormat());
  RH_TRY(
      store.Execute("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA "
                    "journal_size_limit = 16777216"));
  return store;
}

absl::Status Store::CheckFormat() const {
  RH_ASSIGN(const int64_t tables, Number("SELECT count(*) FROM sqlite_schema"));
  if (tables == 0) return Execute(absl::StrFormat(kSchema, kApplicationId, kStateFormat).c_str());
  RH_ASSIGN(const int64_t application, Number("PRAGMA application_id"));
  RH_ASSIGN(const int64_t format, Number("PRAGMA user_version"));
  if (application != kApplicationId)
    return absl::FailedPreconditionError(path_.string() + " is the database of another program");
  if (format >= 1 && format <= kStateFormat) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      path_.string(), " has format ", format, ", and this version reads up to ", kStateFormat));
}

absl::Status Store::Failure() const {
  return absl::InternalError(absl::StrCat(path_.string(), ": ", sqlite3_errmsg(database_.get())));
}

absl::Status Store::Execute(const char* sql) const {
  return sqlite3_exec(database_.get(), sql, nullptr, nullptr, nullptr) == SQLITE_OK
             ? absl::OkStatus()
             : Failure();
}

absl::StatusOr<int64_t> Store::Number(const char* sql) const {
  Statement query(*this, sql);
  RH_TRY(query.Next());
  return query.Column<int64_t>(0);
}

absl::StatusOr<std::string> Store::Fact(std::string_view name) const {
  Statement query(*this, "SELECT value FROM facts WHERE key = ?");
  RH_ASSIGN(const bool found, query.With(name).Next());
  return found ? query.Column<std::string>(0) : "";
}

absl::Status Store::SetFact(std::string_view name, std::string_view value) const {
  return Statement(*this, "REPLACE INTO facts VALUES (?, ?)").With(name, value).Next().status();
}

template <class Key, class Message>
absl::Status Store::LoadTable(std::string_view table,
                              std::map<Key, std::optional<Message>>& rows) const {
  Statement query(*this, absl::StrCat("SELECT key, record FROM ", table));
  while (true) {
    RH_ASSIGN(const bool found, query.Next());
    if (!found) return absl::OkStatus();
    const Key key = query.Column<Key>(0);
    if (!rows[key].emplace().ParseFromString(query.Column<std::string_view>(1)))
      return absl::DataLossError(
          absl::StrCat(path_.string(), ": row ", key, " of ", table, " is damaged"));
  }
}

absl::StatusOr<Records> Store::Load() const {
  Records records;
  RH_TRY(LoadTable("nodes", records.nodes));
  RH_TRY(LoadTable("jobs", records.jobs));
  RH_ASSIGN(const int64_t format, Number("PRAGMA user_version"));
  if (format > 1) RH_TRY(LoadTable("parts", records.parts));
  RH_TRY(LoadTable("submissions", records.submissions));
  RH_ASSIGN(records.last_id, Number("SELECT max(value) FROM facts WHERE key = 'last_id'"));
  return records;
}

template <class Key, class Message>
absl::Status Store::WriteTable(std::string_view table,
                               const std::map<Key, std::optional<Message>>& rows) const {
  if (rows.empty()) return absl::OkStatus();
  Statement replace(*this, absl::StrCat("REPLACE INTO ", table, " VALUES (?, ?)"));
  Statement remove(*this, absl::StrCat("DELETE FROM ", table, " WHERE key = ?"));
  for (const auto& [key, record] : rows) {
    RH_TRY(record ? replace.With(key, Blob{record->SerializeAsString()}).Next()
                  : remove.With(key).Next());
  }
  return absl::OkStatus();
}

absl::Status Store::Write(const Records& changes) const {
  RH_TRY(Execute("BEGIN IMMEDIATE"));
  RH_ASSIGN(const int64_t format, Number("PRAGMA user_version"));
  if (format == 1) RH_TRY(Execute(kUpgradeFromFormat1));
  RH_TRY(WriteTable("nodes", changes.nodes));
  RH_TRY(WriteTable("jobs", changes.jobs));
  RH_TRY(WriteTable("parts", changes.parts));
  RH_TRY(WriteTable("submissions", changes.submissions));
  RH_TRY(SetFact("last_id", absl::StrCat(changes.last_id)));
  return Execute("COMMIT");
}

absl::Status Store::Commit(const Records& changes) const {
  absl::Status status = Write(changes);
  // SQLite may have rolled back already, in which case ROLLBACK fails harmlessly.
  if (!status.ok()) Execute("ROLLBACK").IgnoreError();
  return status;
}

}  // namespace rankherd
