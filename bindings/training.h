// This file binds rankherd/training.h and rankherd/models.h. python/rankherd/training.py and
// models.py wrap it.
#pragma once

#include "bindings/conversions.h"
#include "rankherd/training.h"

namespace rankherd {

// A Borrowed object belongs to the Training, which only the driver's main thread may use.
template <class T>
struct Borrowed {
  T* operator->() const {
    RequireMainThread();
    return object;
  }

  T* object;
};

using BoundTraining = Borrowed<Training>;

void BindTraining(nb::module_& module);

}  // namespace rankherd
