// This file defines Method, with which an actor type declares its interface. The callers and the
// implementation share one struct such as this:
//
//   struct Counter {
//     static constexpr std::string_view kType = "counter";
//     using Config = CounterConfig;
//     static constexpr Method<Counter, AddRequest, Total> kAdd{"add"};
//   };
//
// Configs, requests and replies are protobuf messages, and each must be smaller than 2 GiB.
#pragma once

#include <string_view>

namespace rankherd {

template <class Type, class Request, class Reply>
struct Method {
  // The method's name, which `status` shows as the actor's phase while the method runs.
  std::string_view name;
};

}  // namespace rankherd
