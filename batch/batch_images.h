// The images of a micro-batch: their tokens' positions, and the ranks that encode them.
#pragma once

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
// By an image's number.
using Pixels = google::protobuf::Map<int32_t, std::string>;

inline int TokensOf(const wire::Image& image) { return image.rows() * image.columns(); }

// Adds it to `images`, for a prompt whose first token has the index `prompt_start`.
void AddImage(const PromptImage& image, int number, int prompt_start, Images& images);

// Once `batch` has all its segments and images. If it has any, positions get three coordinates. All
// of text's are the same. An image's are its first position, and that plus its row and its column.
void PlaceImages(wire::MicroBatch& batch);

// That of the token after a prompt of `tokens`. An image uses up as many as its longer side has.
int64_t PositionAfter(int64_t tokens, const Images& images);

// Whether they follow each other within so many tokens.
absl::Status CheckImagePlaces(const Images& images, int64_t tokens);

// The indices of those that `rank` encodes. The ranks of the first stage that work on a micro-batch
// divide its images as evenly as whole images allow.
std::vector<int> ImagesOfRank(const Images& images, const Mesh& mesh, int rank);

}  // namespace rankherd
