#include "kernels/reference/project.h"

#include <cmath>
#include <numeric>

#include "kernels/ops/tensor.h"

namespace expertd::ops {

std::vector<Row> ProjectRows(const ExpertdProjectArgs& args, const std::vector<int64_t>& tokens) {
  std::vector<Row> x = LoadRows(args.x, tokens);
  if (args.rms_epsilon > 0) {
    for (Row& row : x) {
      const double squares = std::inner_product(row.begin(), row.end(), row.begin(), 0.0);
      const double rms = std::sqrt(squares / row.size() + args.rms_epsilon);
      for (double& value : row) value /= rms;
    }
  }
  std::vector<Row> out = Linear(args.weight, args.bias, x);
  for (size_t i = 0; i < tokens.size(); ++i)
    AddRow(out[i], LoadRow(Select(args.addend, tokens[i])));
  return out;
}

void Reference(const ExpertdProjectArgs& args, TokenSubset tokens) {
  const std::vector<int64_t> listed = ListTokens(tokens, args.x.shape[0]);
  StoreRows(args.out, listed, ProjectRows(args, listed));
}

}  // namespace expertd::ops
