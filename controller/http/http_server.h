// HttpServer serves GET requests over HTTP or HTTPS, with fixed limits on threads and connections.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "common/rpc/address.h"
#include "common/rpc/tls.h"

namespace httplib {
class Server;
}

namespace rankherd {

struct HttpRequest {
  // The request's path, with percent-encoding already decoded.
  std::string path;
  std::map<std::string, std::string> query;
  std::string authorization;
};

struct HttpResponse {
  int status = 200;
  std::string type;
  std::string body;
  std::map<std::string, std::string> headers = {};
};

// The server runs on its own threads from Start() until it is destroyed.
class HttpServer {
 public:
  // The handler is called concurrently from several threads.
  using Handler = std::function<HttpResponse(const HttpRequest&)>;

  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(
      Address address, const std::optional<TlsIdentity>& identity, Handler handler);
  ~HttpServer();

  const Address& address() const { return address_; }

 private:
  HttpServer(std::unique_ptr<httplib::Server> server, Address address);

  std::unique_ptr<httplib::Server> server_;
  Address address_;
  std::jthread thread_;
};

}  // namespace rankherd
