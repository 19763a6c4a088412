// This file passes large arrays between the processes of one node, through shared memory.
//
// The sender copies the arrays into a segment, which is an anonymous file, and sends only a ticket.
// Each reader maps the segment copy-on-write. It holds a shared lock on the file for as long as
// that mapping lives, so the sender knows when it may use the segment again. That matters because a
// copy into new pages takes several times as long. The kernel frees a segment with its last user.
#pragma once

#include "bindings/conversions.h"

namespace rankherd {

// Returns whether a message starts with a ticket. python/rankherd/_runtime/values.py writes these.
inline bool NamesASegment(std::string_view message) { return message.starts_with('\1'); }

// Tells the sender of a message that nobody else will map its segment, if it has one.
void GiveUpSegmentOf(std::string_view message);

void BindSegments(nb::module_& module);

}  // namespace rankherd
