// The controller's records in an SQLite database.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "controller/core/records.h"

struct sqlite3;

namespace rankherd {

// SQLite's user_version. Raised when an older controller would misread the database.
inline constexpr int kStateFormat = 1;

// Not thread-safe. Every error names the file.
class Store {
 public:
  // Creates the file, for its owner alone, if there is none. One that cannot be used is left as it
  // is.
  static absl::StatusOr<Store> Open(const std::filesystem::path& path);

  absl::StatusOr<Records> Load() const;
  // All or nothing, and on the disk when it returns.
  absl::Status Commit(const Records& changes) const;

  // Small facts beside the records. One that was never set is empty.
  absl::StatusOr<std::string> Fact(std::string_view name) const;
  absl::Status SetFact(std::string_view name, std::string_view value) const;

 private:
  class Statement;

  Store(std::filesystem::path path, sqlite3* database);

  absl::Status Failure() const;
  absl::Status Execute(const char* sql) const;
  absl::StatusOr<int64_t> Number(const char* sql) const;
  absl::Status CheckFormat() const;
  template <class Key, class Message>
  absl::Status LoadTable(std::string_view table, std::map<Key, std::optional<Message>>& rows) const;
  template <class Key, class Message>
  absl::Status WriteTable(std::string_view table,
                          const std::map<Key, std::optional<Message>>& rows) const;
  absl::Status Write(const Records& changes) const;

  std::filesystem::path path_;
  std::unique_ptr<sqlite3, int (*)(sqlite3*)> database_;
};

}  // namespace rankherd
