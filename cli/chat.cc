#include "cli/chat.h"

#include <unistd.h>

#include <iostream>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "common/status.h"
#include "common/text.h"
#include "httplib.h"
#include "nlohmann/json.hpp"

namespace rankherd {
namespace {

using Json = nlohmann::json;

// Returns the text at `pointer`, or "" if there is none.
std::string TextIn(std::string_view json, const char* pointer) {
  const Json parsed = Json::parse(json, nullptr, /*allow_exceptions=*/false);
  const Json::json_pointer place(pointer);
  return parsed.contains(place) && parsed[place].is_string() ? parsed[place].get<std::string>()
                                                             : "";
}

// Prints the reply to `messages` as it is streamed, and returns it. A request that the server
// refuses gives INVALID_ARGUMENT.
absl::StatusOr<std::string> PrintReply(httplib::Client& client, const Json& messages) {
  std::string reply;
  std::string unread;
  std::string refusal;
  const auto read = [&](const char* data, size_t size) {
    unread.append(data, size);
    for (size_t end = 0; (end = unread.find("\n\n")) != std::string::npos;
         unread.erase(0, end + 2)) {
      const std::string_view event =
          absl::StripPrefix(std::string_view(unread).substr(0, end), "data: ");
      const std::string text = TextIn(event, "/choices/0/delta/content");
      std::cout << Printable(text) << std::flush;
      reply += text;
      refusal += TextIn(event, "/error/message");
    }
    return true;
  };
  const httplib::Result result =
      client.Post("/v1/chat/completions", {}, Json{{"messages", messages}, {"stream", true}}.dump(),
                  "application/json", read);
  if (!result)
    return absl::UnavailableError("the server has gone: " + httplib::to_string(result.error()));
  refusal += TextIn(unread, "/error/message");
  if (result->status != httplib::OK_200 || !refusal.empty()) return Invalid(refusal);
  std::cout << "\n" << std::flush;
  return reply;
}

}  // namespace

absl::Status Chat(const std::string& url, const std::string& token) {
  httplib::Client client(std::string(absl::StripSuffix(url, "/v1")));
  client.set_bearer_token_auth(token);
  // The job's own hang detection bounds the wait for a token.
  client.set_read_timeout(std::chrono::hours(24));
  const bool is_terminal = isatty(STDIN_FILENO) != 0;
  if (is_terminal) std::cerr << "/clear forgets the conversation, and Ctrl-D ends it\n";
  Json messages = Json::array();
  for (std::string line; std::cerr << (is_terminal ? "> " : ""), std::getline(std::cin, line);) {
    absl::StripAsciiWhitespace(&line);
    if (line == "/clear") messages.clear();
    if (line == "/clear" || line.empty()) continue;
    messages.push_back({{"role", "user"}, {"content", ValidUtf8(line)}});
    const absl::StatusOr<std::string> reply = PrintReply(client, messages);
    if (reply.ok()) {
      messages.push_back({{"role", "assistant"}, {"content", *reply}});
    } else if (is_terminal && absl::IsInvalidArgument(reply.status())) {
      std::cerr << Printable(reply.status().message()) << "\n";
      messages.erase(messages.size() - 1);
    } else {
      return reply.status();
    }
  }
  return absl::OkStatus();
}

}  // namespace rankherd
