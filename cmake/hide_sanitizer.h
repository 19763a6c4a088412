// Comes before all else in a sanitized build. Abseil and protobuf change the layout of their types
// where they see a sanitizer, and their libraries are prebuilt without one.
#pragma once
#pragma GCC system_header

#undef __SANITIZE_ADDRESS__
#undef __SANITIZE_THREAD__
#undef __has_feature
