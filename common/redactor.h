// This file recognises secrets, such as API keys, and redacts their values from text.

#pragma once

#include <bitset>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "google/protobuf/message.h"

namespace rankherd {

// Returns whether an environment variable is a secret, as HF_TOKEN, OPENAI_APIKEY and PGPASSWORD
// are.
bool IsSecretVariable(std::string_view name, std::string_view value);

// Returns whether an entry of a free-form map, such as a reward's `kwargs`, is a secret. Names like
// `answer_key` and `eos_token` are common there, so they count only if the value looks random.
bool IsSecretArgument(std::string_view name, std::string_view value);

// Returns whether `value` is an absolute path that exists on this machine, or a colon-separated
// list that starts with one. Such a value is not treated as a secret.
bool IsExistingPath(std::string_view value);

// Returns the secrets among this process's own variables, which its children inherit.
std::map<std::string, std::string> InheritedSecrets();

class Redactor {
 public:
  // `secrets` maps names to values.
  explicit Redactor(const std::map<std::string, std::string>& secrets);

  // Returns `text` with each secret replaced by "[secret NAME]". Any 12 consecutive characters of a
  // key are also replaced, because a message may have truncated, wrapped or escaped the key.
  std::string Redact(std::string_view text) const;
  // Redacts every string field of `message` in place, including those of nested messages.
  void Redact(google::protobuf::Message& message) const;
  // Returns each text that Redact() replaces, with the name of its secret.
  std::map<std::string, std::string> Patterns() const;

 private:
  struct Pattern {
    std::string text;
    std::string name;
  };

  void Add(std::string_view text, const std::string& name);

  // `patterns_` is indexed by a pattern's first four bytes. `starts_` has a bit for each pattern's
  // first two bytes, which rules out most text without a hash lookup.
  absl::flat_hash_map<std::string, std::vector<Pattern>> patterns_;
  std::bitset<1 << 16> starts_;
};

}  // namespace rankherd
