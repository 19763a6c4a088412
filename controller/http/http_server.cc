#include "controller/http/http_server.h"

#include "absl/strings/str_cat.h"
#include "httplib.h"

namespace rankherd {
namespace {

// Each open connection occupies a thread. A new connection is closed if all threads are busy and
// the queue is full.
constexpr size_t kIdleHttpThreads = 2;
constexpr size_t kMaxHttpThreads = 64;
constexpr size_t kMaxQueuedConnections = 256;

std::unique_ptr<httplib::Server> NewServer(const std::optional<TlsIdentity>& identity) {
  if (!identity) return std::make_unique<httplib::Server>();
  return std::make_unique<httplib::SSLServer>(httplib::SSLServer::PemMemory{
      identity->certificate.data(), identity->certificate.size(), identity->private_key.data(),
      identity->private_key.size(), nullptr, 0, nullptr});
}

void Relay(const HttpServer::Handler& handler, const httplib::Request& request,
           httplib::Response& response) {
  HttpResponse answer = handler({.path = request.path,
                                 .query = {request.params.begin(), request.params.end()},
                                 .authorization = request.get_header_value("Authorization")});
  if (request.method != "GET" && request.method != "HEAD" &&
      answer.status != httplib::Unauthorized_401)
    answer = {httplib::MethodNotAllowed_405,
              "text/plain",
              "only GET is served\n",
              {{"Allow", "GET, HEAD"}}};
  response.status = answer.status;
  for (const auto& [name, value] : answer.headers) response.set_header(name, value);
  response.set_content(std::move(answer.body), answer.type);
}

}  // namespace

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(
    Address address, const std::optional<TlsIdentity>& identity, Handler handler) {
  std::unique_ptr<httplib::Server> server = NewServer(identity);
  if (!server->is_valid())
    return absl::InvalidArgumentError("OpenSSL refuses the certificate or its key");
  server->new_task_queue = [] {
    return new httplib::ThreadPool(kIdleHttpThreads, kMaxHttpThreads, kMaxQueuedConnections);
  };
  server->set_payload_max_length(0);
  server->set_keep_alive_timeout(2);
  // httplib's default is SO_REUSEPORT, with which two controllers would share a port.
  server->set_socket_options([](int socket) {
    const int yes = 1;
    setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
  });
  // Requests are handled before httplib's routing, so that a request's body is never read.
  server->set_pre_routing_handler(
      [handler = std::move(handler)](const httplib::Request& request, httplib::Response& response) {
        Relay(handler, request, response);
        return httplib::Server::HandlerResponse::Handled;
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
  return std::unique_ptr<HttpServer>(new HttpServer(std::move(server), std::move(address)));
}

HttpServer::HttpServer(std::unique_ptr<httplib::Server> server, Address address)
    : server_(std::move(server)),
      address_(std::move(address)),
      thread_([this] { server_->listen_after_bind(); }) {
  server_->wait_until_ready();
}

HttpServer::~HttpServer() { server_->stop(); }

}  // namespace rankherd
