// The controller's HTTP routes: GET /healthz, and GET /api/status with the token.
#pragma once

#include <memory>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "common/address.h"
#include "controller/shell.h"

namespace httplib {
class Server;
}

namespace rankherd {

// Serves until it is destroyed.
class HttpApi {
 public:
  static absl::StatusOr<std::unique_ptr<HttpApi>> Start(Address address, ControllerShell& shell,
                                                        const std::string& token);
  ~HttpApi();

  const Address& address() const { return address_; }

 private:
  HttpApi(std::unique_ptr<httplib::Server> server, Address address);

  std::unique_ptr<httplib::Server> server_;
  Address address_;
  std::jthread thread_;
};

}  // namespace rankherd
