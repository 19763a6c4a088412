#include "controller/http_api.h"

#include "absl/strings/str_cat.h"
#include "common/text.h"
#include "common/token.h"
#include "httplib.h"

namespace rankherd {

absl::StatusOr<std::unique_ptr<HttpApi>> HttpApi::Start(Address address, ControllerShell& shell,
                                                        const std::string& token) {
  auto server = std::make_unique<httplib::Server>();
  server->set_payload_max_length(0);
  server->set_keep_alive_timeout(1);
  // httplib's default is SO_REUSEPORT, with which two controllers would share a port.
  server->set_socket_options([](int socket) {
    const int yes = 1;
    setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
  });
  server->Get("/healthz", [](const httplib::Request&, httplib::Response& response) {
    response.set_content("ok\n", "text/plain");
  });
  server->Get(
      "/api/status", [&shell, token](const httplib::Request& request, httplib::Response& response) {
        if (Authorizes(request.get_header_value("Authorization"), token)) {
          response.set_content(ToJson(*shell.Describe("")) + "\n", "application/json");
        } else {
          response.status = httplib::Unauthorized_401;
          response.set_content("send the header 'Authorization: Bearer TOKEN'\n", "text/plain");
        }
      });

  const std::string asked = address.ToString();
  if (address.port == 0) {
    address.port = server->bind_to_any_port(address.host);
  } else if (!server->bind_to_port(address.host, address.port)) {
    address.port = -1;
  }
  if (address.port < 0) {
    return absl::UnavailableError(absl::StrCat(
        "cannot listen on ", asked, ": the port is in use, or the host is not this machine"));
  }
  return std::unique_ptr<HttpApi>(new HttpApi(std::move(server), std::move(address)));
}

HttpApi::HttpApi(std::unique_ptr<httplib::Server> server, Address address)
    : server_(std::move(server)),
      address_(std::move(address)),
      thread_([this] { server_->listen_after_bind(); }) {
  server_->wait_until_ready();
}

HttpApi::~HttpApi() { server_->stop(); }

}  // namespace rankherd
