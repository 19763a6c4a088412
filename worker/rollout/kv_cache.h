// The keys and values of sequences that are decoded together.
#pragma once

#include <cstdint>
#include <vector>

#include "worker/model/weights.h"

namespace rankherd {

// A row for each sequence. Prompts are aligned at their ends, so that every row's next token goes
// to the same column. The live rows are always the first ones.
class KvCache {
 public:
  static int64_t BytesPerToken(const Weights& weights);

  KvCache(const Weights& weights, const std::vector<int64_t>& prompt_lengths, int64_t new_tokens);

  // Where token `index` of a prompt of `length` goes in `row`.
  int64_t PromptPlace(int64_t row, int64_t length, int64_t index) const {
    return row * storage_.size(3) + prompt_columns_ - length + index;
  }

  // places: [n]; key, value: [n, kv_heads, dim]
  void StorePrompts(int64_t layer, const at::Tensor& places, const at::Tensor& key,
                    const at::Tensor& value);

  // Opens the column for one more token in each row.
  void Advance() { ++columns_; }

  // Stores the live rows' new key and value, and attends over all that each row holds.
  at::Tensor Attend(int64_t layer, const at::Tensor& query, const at::Tensor& key,
                    const at::Tensor& value);

  // Puts row `from` in the place of a row that has finished.
  void MoveRow(int64_t from, int64_t to);

 private:
  const int64_t prompt_columns_;
  // Those in use.
  int64_t columns_;
  at::Tensor storage_;  // [layers, 2, rows, columns, kv_heads, dim]
  at::Tensor visible_;  // [rows, 1, 1, columns], false before a row's prompt
};

}  // namespace rankherd
