// One query and two keys on the CPU: small enough to check in one's head.
#include <array>
#include <cmath>
#include <cstdlib>
#include <iostream>

#include <tileattn/tileattn.hpp>

int main() {
  using tileattn::ConstView, tileattn::DType, tileattn::View;

  // The scores are ln 3 and 0, so the two values get the probabilities 3/4 and 1/4.
  const std::array<float, 2> q = {1, 0};
  const std::array<float, 4> k = {std::log(3.0F), 0, 0, 1};
  const std::array<float, 4> v = {4, 0, 0, 8};
  std::array<float, 2> out{};

  // Shapes are (batch, seq, heads, dim).
  tileattn::attention(ConstView::contiguous(q.data(), DType::fp32, {1, 1, 1, 2}),
                      ConstView::contiguous(k.data(), DType::fp32, {1, 2, 1, 2}),
                      ConstView::contiguous(v.data(), DType::fp32, {1, 2, 1, 2}),
                      View::contiguous(out.data(), DType::fp32, {1, 1, 1, 2}), {.scale = 1.0});

  std::cout << "got (" << out[0] << ", " << out[1] << "), expected (3, 2)\n";
  const bool right = std::abs(out[0] - 3) < 1e-5F && std::abs(out[1] - 2) < 1e-5F;
  return right ? EXIT_SUCCESS : EXIT_FAILURE;
}
