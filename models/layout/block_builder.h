// BlockBuilder lays out one block's parameters in the block's flat buffer, and adds the block to a
// WeightLayout.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <utility>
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

  // A Module is one tensor of the files. It has several parts if it fuses matrices along its rows.
  struct Module {
    Module(std::string_view own_name, Dimension rows) : name(own_name), parts{rows} {}
    Module(std::string_view own_name, std::vector<Dimension> rows)
        : name(own_name), parts(std::move(rows)) {}

    std::string name;
    std::vector<Dimension> parts;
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

  // A ConstantVector is a tensor of `block` that is never trained. A block has at most one.
  struct ConstantVector {
    size_t block;
    Param id;
    std::string name;
    int64_t size;
  };

  // `prefix` is prepended to the names of the block's tensors.
  BlockBuilder(WeightLayout& layout, BlockLayout block, std::string prefix);

  const Partition& partition() const { return layout_.partition; }
  // Returns the number of ranks that split the block.
  int ways() const { return block_.ways; }

  Dimension Hidden() const { return Whole(layout_.config.hidden_size); }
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
  // These add a matrix that can have an adapter.
  void Linear(Param weight, const std::vector<Module>& modules, Dimension columns);
  void Linear(Param weight, Param bias, bool has_bias, const std::vector<Module>& modules,
              Dimension columns);
  // Adds the matrices of `count` experts, stacked along `rows`. No ".weight" is appended to `name`.
  void Experts(Param id, std::string_view name, int64_t count, Dimension rows, Dimension columns);
  // Asks for a vector in the block's block of constants.
  void Constant(Param id, std::string_view name, int64_t size);
  // Gives the module that was added last the shape that it has in the files. The model still uses
  // it as a matrix.
  void Reshape(const std::vector<int64_t>& shape);

  // Works like Weight(), but appends `suffix` to the modules' names.
  void Stack(Param id, const std::vector<Module>& modules, std::string_view suffix,
             std::optional<Dimension> matrix_columns);

  void Finish();

  // Returns what Linear() and Experts() have added.
  const std::vector<Projection>& projections() const { return projections_; }
  const std::vector<ConstantVector>& constants() const { return constants_; }

 private:
  void AddProjection(Param id, const std::vector<Module>& modules, Dimension columns);

  WeightLayout& layout_;
  BlockLayout block_;
  std::string prefix_;
  std::vector<Projection> projections_;
  std::vector<ConstantVector> constants_;
};

}  // namespace rankherd
