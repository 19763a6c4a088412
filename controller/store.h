// Store keeps the controller's durable records in an SQLite database.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "controller/core/records.h"

struct sqlite3;

namespace rankherd {

// The version of the database format, which is stored as SQLite's user_version. Increase it when an
// older controller would misread the database.
inline constexpr int kStateFormat = 2;

// This class is not thread-safe. Every error that it returns names the database file.
class Store {
 public:
  // Opens the database, or creates it with mode 0600 if it does not exist. The first Commit()
  // upgrades an older format. If an existing file is not a usable database, this returns an error
  // and leaves the file unchanged.
  static absl::StatusOr<Store> Open(const std::filesystem::path& path);

  absl::StatusOr<Records> Load() const;
  // Writes `changes` in one atomic transaction, which is on disk when the call returns.
  absl::Status Commit(const Records& changes) const;

  // Facts are small key-value pairs stored next to the records. An unset fact reads as empty.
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
