#include "common/redactor.h"

#include <unistd.h>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "common/file.h"
#include "common/text.h"
#include "re2/re2.h"

namespace rankherd {
namespace {

namespace pb = google::protobuf;

constexpr size_t kPrefixBytes = 4;
constexpr size_t kPieceBytes = 12;
// A value shorter than this is redacted only if its name clearly marks it as a secret. Otherwise a
// value such as that of a forwarded DEBUG=true would be replaced in unrelated text.
constexpr size_t kShortestUnnamed = 8;

bool SurelyNamesSecret(std::string_view name) {
  static constexpr LazyRE2 kEnding = {
      "(?i)((api|access|secret|private|license|subscription)[-_]?keys?|passw(or)?d|passphrase|"
      "secret|credentials?|authorization|cookie|"
      R"((api|access|auth|bearer|hf|refresh|session)[-_]?token)([-_]?\d+)?$)"};
  return RE2::PartialMatch(name, *kEnding);
}

// This rule applies only to environment variables, because an argument such as `all_pass` is not a
// password.
bool NamesPassword(std::string_view variable) {
  static constexpr LazyRE2 kEnding = {"(?i)_(pass|pwd)$"};
  return RE2::PartialMatch(variable, *kEnding);
}

// Returns the part of `value` that has the form of a secret, or "" if there is none. That is a
// password or key in a URL, or an API key with the prefix of a well-known service.
std::string SecretPartOf(std::string_view value) {
  static constexpr LazyRE2 kPassword = {R"(://[^/\s:@]*:([^/\s]+)@)"};
  static constexpr LazyRE2 kQuery = {
      R"((?i)[?&][\w-]*(?:key|token|secret|password|sig|signature)=([^&#\s]{8,}))"};
  static constexpr LazyRE2 kPrefixed = {
      R"(\b((?:sk-|hf_|gh[pousr]_|github_pat_|glpat-|xox[abp]-|AKIA|AIza)[\w-]*[[:alnum:]]{16}[\w-]*))"};
  std::string part;
  for (const RE2* form : {kPassword.get(), kQuery.get(), kPrefixed.get()}) {
    if (RE2::PartialMatch(value, *form, &part)) break;
  }
  return part;
}

size_t StartOf(std::string_view text) {
  return static_cast<uint8_t>(text[0]) << 8 | static_cast<uint8_t>(text[1]);
}

}  // namespace

bool IsSecretVariable(std::string_view name, std::string_view value) {
  static constexpr LazyRE2 kWord = {"(?i)(^|_)(token|secret|key|password)(_|$)|token$"};
  return RE2::PartialMatch(name, *kWord) || NamesPassword(name) || IsSecretArgument(name, value);
}

bool IsSecretArgument(std::string_view name, std::string_view value) {
  static constexpr LazyRE2 kAmbiguous = {
      R"((?i)(token|key|auth|[-_](pass|pwd|pat))s?([-_]?\d+)?$)"};
  static constexpr LazyRE2 kKey = {R"((Bearer )?[\w.+/=:-]{12,})"};
  static constexpr LazyRE2 kRandom = {R"(\d.*\d|([A-Z].*){4})"};
  return SurelyNamesSecret(name) || !SecretPartOf(value).empty() ||
         (RE2::PartialMatch(name, *kAmbiguous) && RE2::FullMatch(value, *kKey) &&
          RE2::PartialMatch(value, *kRandom));
}

bool IsExistingPath(std::string_view value) {
  return value.starts_with('/') && Exists(value.substr(0, value.find(':')));
}

std::map<std::string, std::string> InheritedSecrets() {
  // A variable such as SSH_KEY_NAME only says where the secret is.
  static constexpr LazyRE2 kPointer = {"(?i)_(name|file|path|dir|type)$"};
  std::map<std::string, std::string> secrets;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::pair<std::string, std::string> variable =
        absl::StrSplit(*entry, absl::MaxSplits('=', 1));
    const auto& [name, value] = variable;
    if (IsSecretVariable(name, value) && !RE2::PartialMatch(name, *kPointer))
      secrets.insert(variable);
  }
  return secrets;
}

Redactor::Redactor(const std::map<std::string, std::string>& secrets) {
  for (const auto& [name, padded] : secrets) {
    const std::string_view value = absl::StripAsciiWhitespace(padded);
    if (IsExistingPath(value)) continue;
    const std::string part = SecretPartOf(value);
    Add(part, name);
    if (value.size() < kShortestUnnamed && !SurelyNamesSecret(name) && !NamesPassword(name))
      continue;
    Add(value, name);
    Add(absl::CEscape(value), name);
    // Do not match substrings of a path or a URL, because they also occur in much harmless text.
    if (absl::StrContains(value, '/') && (!part.empty() || !IsSecretVariable(name, value)))
      continue;
    for (size_t first = 0; first + kPieceBytes <= value.size(); ++first)
      Add(value.substr(first, kPieceBytes), name);
  }
}

void Redactor::Add(std::string_view text, const std::string& name) {
  if (text.size() < kPrefixBytes) return;
  starts_.set(StartOf(text));
  patterns_[text.substr(0, kPrefixBytes)].push_back({std::string(text), name});
}

std::map<std::string, std::string> Redactor::Patterns() const {
  std::map<std::string, std::string> names;
  for (const auto& [prefix, patterns] : patterns_) {
    for (const Pattern& pattern : patterns) names.emplace(pattern.text, pattern.name);
  }
  return names;
}

std::string Redactor::Redact(std::string_view text) const {
  std::string redacted;
  // All text before this offset has been copied or replaced.
  size_t done = 0;
  for (size_t at = 0; at + kPrefixBytes <= text.size(); ++at) {
    const std::string_view rest = text.substr(at);
    if (!starts_[StartOf(rest)]) continue;
    const auto candidates = patterns_.find(rest.substr(0, kPrefixBytes));
    if (candidates == patterns_.end()) continue;
    for (const Pattern& pattern : candidates->second) {
      if (!rest.starts_with(pattern.text)) continue;
      if (at >= done)
        absl::StrAppend(&redacted, text.substr(done, at - done), "[secret ", pattern.name, "]");
      done = std::max(done, at + pattern.text.size());
    }
  }
  return redacted.append(text.substr(done));
}

void Redactor::Redact(pb::Message& message) const {
  const pb::Reflection& reflection = *message.GetReflection();
  std::vector<const pb::FieldDescriptor*> fields;
  reflection.ListFields(message, &fields);
  for (const pb::FieldDescriptor* field : fields) {
    const bool is_text = field->type() == pb::FieldDescriptor::TYPE_STRING;
    if (!is_text && field->message_type() == nullptr) continue;
    if (!field->is_repeated() && is_text) {
      reflection.SetString(&message, field,
                           ValidUtf8(Redact(reflection.GetString(message, field))));
    } else if (!field->is_repeated()) {
      Redact(*reflection.MutableMessage(&message, field));
    }
    for (int i = 0; field->is_repeated() && i < reflection.FieldSize(message, field); ++i) {
      if (is_text) {
        reflection.SetRepeatedString(
            &message, field, i, ValidUtf8(Redact(reflection.GetRepeatedString(message, field, i))));
      } else {
        Redact(*reflection.MutableRepeatedMessage(&message, field, i));
      }
    }
  }
}

}  // namespace rankherd
