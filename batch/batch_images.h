// This file gives a micro-batch's image tokens their M-RoPE positions, and assigns each image to
// the rank that encodes it.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "google/protobuf/map.h"
#include "rankherd/samples.h"
#include "rankherd/wire/batch.pb.h"
#include "sharding/mesh.h"

namespace rankherd {

using Images = google::protobuf::RepeatedPtrField<wire::Image>;
// Pixels maps an image's number (wire::Image::number) to its bytes.
using Pixels = google::protobuf::Map<int32_t, std::string>;

inline int TokensOf(const wire::Image& image) { return image.rows() * image.columns(); }

// Appends `image` to `images`. `prompt_start` is the index of its prompt's first token in the
// batch.
void AddImage(const PromptImage& image, int number, int prompt_start, Images& images);

// Fills in the M-RoPE positions and `image_tokens` of a batch that has images. Call it after all
// segments and images have been added. A text token has the same value in all three coordinates. A
// token of an image that starts at position p has (p, p + row, p + column).
void AssignMropePositions(wire::MicroBatch& batch);

// Returns the M-RoPE position of the token at `index` in a sequence that has `images`. An image
// advances the position by the length of its longer side, not by its token count.
std::array<int64_t, 3> MropePositionAt(int64_t index, const Images& images);

// Returns OUT_OF_RANGE unless the images are non-empty, in order and without overlap, and lie
// within the first `tokens` tokens.
absl::Status CheckImagePlaces(const Images& images, int64_t tokens);

// Returns the indices of the images that `rank` encodes. The cp x tp ranks of the first pipeline
// stage that share a micro-batch split its images as evenly as whole images allow.
std::vector<int> ImagesOfRank(const Images& images, const Mesh& mesh, int rank);

}  // namespace rankherd
