// How an actor type is described to both its callers and its implementation.
//
//   struct Counter {
//     static constexpr std::string_view kType = "counter";
//     using Config = CounterConfig;
//     static constexpr Method<Counter, AddRequest, Total> kAdd{"add"};
//   };
//
// Configs, requests and replies are protobuf messages, each under 2 GiB.
#pragma once

#include <string_view>

namespace rankherd {

template <class Type, class Request, class Reply>
struct Method {
  // Shown as the actor's phase while the method runs.
  std::string_view name;
};

}  // namespace rankherd
