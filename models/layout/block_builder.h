// Lays out one block's parameters in its buffer, and adds the block to a WeightLayout.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "models/layout/weight_layout.h"

namespace rankherd {

class BlockBuilder {
 public:
  // One axis of a tensor, and this rank's stretch of it.
  struct Dimension {
    int64_t whole = 1;
    int64_t first = 0;
    // With any padding, which lies past `whole`.
    int64_t size = 1;
    // So many ranks have this stretch.
    int copies = 1;
  };

  struct Module {
    std::string_view name;
    Dimension rows;
  };

  // `prefix` is that of its tensors' names.
  BlockBuilder(WeightLayout& layout, BlockLayout block, std::string prefix);

  Dimension Whole(int64_t size) const { return {size, 0, size, block_.ways}; }
  Dimension Split(int64_t whole, int64_t each, int copies = 1) const {
    return {whole, layout_.rank % block_.ways / copies * each, each, copies};
  }

  // The modules' weights, stacked by rows. Without `columns`, they are vectors.
  void Weight(Param id, const std::vector<Module>& modules, std::optional<Dimension> columns = {}) {
    Stack(id, modules, ".weight", columns);
  }
  void Bias(Param id, const std::vector<Module>& modules) { Stack(id, modules, ".bias", {}); }
  void Linear(Param weight, Param bias, bool has_bias, const std::vector<Module>& modules,
              Dimension columns);
  // A tensor with more than two axes, which is computed with as a matrix. `name` is complete.
  void Folded(Param id, std::string_view name, std::vector<int64_t> shape, Dimension rows,
              Dimension columns);

  void Finish();

 private:
  void Stack(Param id, const std::vector<Module>& modules, std::string_view suffix,
             std::optional<Dimension> matrix_columns);

  WeightLayout& layout_;
  BlockLayout block_;
  std::string prefix_;
};

}  // namespace rankherd
