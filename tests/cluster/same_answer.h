// Holds a layout to transformers, or to one rank.
#pragma once

#include <string>
#include <vector>

#include "tests/cluster/trial.h"

namespace rankherd {

void ExpectSameGradient(const Tensors& found, const Tensors& truth);
void ExpectSame(const Findings& found, const Findings& truth);

// Each batch in that layout against the same on one rank, in one micro-batch.
void ExpectAsOneRank(const std::string& model, const Layout& layout,
                     const std::vector<Samples>& batches);
void ExpectAsTransformers(const std::string& model, const Layout& layout);

// One sample that is `length` tokens long as the model sees it.
Samples OneOfLength(Dice& dice, int length);
Samples Ragged(Dice& dice, int count, int longest);

// Each switches one on, of those that suit every model.
const std::vector<void (*)(Layout&)>& Techniques();

// bf16 rounds by up to 2^-9 at each of some fifty steps, so one rank is already a few percent from
// fp32. A layout adds roundings to its sums, and may at most double that.
void ExpectCloseInBf16(const fs::path& model, const Layout& layout, Samples& samples);

}  // namespace rankherd
