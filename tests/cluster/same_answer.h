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

}  // namespace rankherd
