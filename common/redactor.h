// Recognises secrets by their names, and removes their values from text.

#pragma once

#include <bitset>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "google/protobuf/message.h"

namespace rankherd {

// Whether an environment variable is a secret, as HF_TOKEN, OPENAI_APIKEY and PGPASSWORD are.
bool IsSecretVariable(std::string_view name, std::string_view value);

// The same for an entry of a free-form map. Names such as `answer_key` and `eos_token` are common
// there, so they count only if the value looks random.
bool IsSecretArgument(std::string_view name, std::string_view value);

// A value that names a file or a folder here, or starts a list of them, is no secret.
bool IsExistingPath(std::string_view value);

// Returns the secrets among this process's own variables, which its children inherit.
std::map<std::string, std::string> InheritedSecrets();

class Redactor {
 public:
  // `secrets` maps names to values.
  explicit Redactor(const std::map<std::string, std::string>& secrets);

  // Replaces each secret with "[secret NAME]". Any 12 consecutive characters of a key count as the
  // key, since a message may have cut it short, or wrapped or escaped it.
  std::string Redact(std::string_view text) const;
  // Does that to every string in the message.
  void Redact(google::protobuf::Message& message) const;

 private:
  struct Pattern {
    std::string text;
    std::string name;
  };

  void Add(std::string_view text, const std::string& name);

  // They are looked up by their first four bytes, and most text is ruled out by the first two.
  absl::flat_hash_map<std::string, std::vector<Pattern>> patterns_;
  std::bitset<1 << 16> starts_;
};

}  // namespace rankherd
