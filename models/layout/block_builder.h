// BlockBuilder lays out one block's parameters in the block's flat buffer, and adds the block to a
// WeightLayout.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "models/layout/weight_layout.h"

namespace rankherd {

class BlockBuilder {
 public:
  // A Dimension is one axis of a tensor, of length `whole`, and the range of it that this rank
  // holds.
  struct Dimension {
    int64_t whole = 1;
    int64_t first = 0;
    // The length of this rank's range. It includes any padding, which lies past `whole`.
    int64_t size = 1;
    // The number of consecutive ranks that hold this same range.
    int copies = 1;
  };

  struct Module {
    std::string_view name;
    Dimension rows;
  };

  // A Projection is a matrix that could have an adapter. The tensors of its modules are
  // consecutive.
  struct Projection {
    size_t block;
    Param weight;
    int first_tensor;
    std::vector<Module> modules;
    Dimension columns;
  };

  // `prefix` is prepended to the names of the block's tensors.
  BlockBuilder(WeightLayout& layout, BlockLayout block, std::string prefix);

  Dimension Whole(int64_t size) const { return {size, 0, size, block_.ways}; }
  Dimension Split(int64_t whole, int64_t each, int copies = 1) const {
    return {whole, layout_.rank % block_.ways / copies * each, each, copies};
  }

  // Adds one parameter that fuses the weights of `modules` along their rows. If `columns` is
  // absent, the weights are vectors.
  void Weight(Param id, const std::vector<Module>& modules, std::optional<Dimension> columns = {}) {
    Stack(id, modules, ".weight", columns);
  }
  void Bias(Param id, const std::vector<Module>& modules) { Stack(id, modules, ".bias", {}); }
  void Linear(Param weight, Param bias, bool has_bias, const std::vector<Module>& modules,
              Dimension columns);
  // Adds a tensor of more than two axes, which the model uses as a matrix of `rows` x `columns`. No
  // ".weight" is appended to `name`.
  void Flattened(Param id, std::string_view name, std::vector<int64_t> shape, Dimension rows,
                 Dimension columns);

  // Works like Weight(), but appends `suffix` to the modules' names.
  void Stack(Param id, const std::vector<Module>& modules, std::string_view suffix,
             std::optional<Dimension> matrix_columns);

  void Finish();

  // Returns what Linear() and Flattened() have added. It refers to the names that they were given.
  const std::vector<Projection>& projections() const { return projections_; }

 private:
  void AddProjection(Param id, const std::vector<Module>& modules, Dimension columns);

  WeightLayout& layout_;
  BlockLayout block_;
  std::string prefix_;
  std::vector<Projection> projections_;
};

}  // namespace rankherd
