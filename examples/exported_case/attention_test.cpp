// A C++ test of an fp8 attention kernel against an exported case:
//
//     lpemu golden attention --mask b:128,0,4 --sink auto -o case.safetensors
//     lpemu export case.safetensors -o case
//     g++ -std=c++17 -O2 attention_test.cpp -o attention_test && ./attention_test case kernel_out.bin
//     lpemu check case.safetensors kernel_out.bin --no-recipe
//
// Put your kernel's launch in the place of `kernel`. The plain loop that stands in for it does not follow the
// golden file's recipe, hence --no-recipe.
#include <cmath>
#include <cstdint>
#include <cstring>
#include <iostream>

#include "exported_case.hpp"

template <class T>
std::vector<T> elements(const Tensor& tensor) {
    std::vector<T> values(tensor.bytes.size() / sizeof(T));
    std::memcpy(values.data(), tensor.bytes.data(), tensor.bytes.size());
    return values;
}

// The real values of "q", "k" or "v": e4m3fn codes times one descale per block of rows.
std::vector<float> dequantized(const ExportedCase& test, const std::string& name, std::size_t block) {
    const Tensor &codes = test.tensors.at(name), &descale = test.tensors.at(name + "_descale");
    if (codes.format != "e4m3fn" || descale.shape.size() != 3)
        throw std::runtime_error("this example takes e4m3fn inputs with per-block descales");
    const std::vector<float> descales = elements<float>(descale);
    const std::size_t length = codes.shape[2], dim = codes.shape[3];
    std::vector<float> values(codes.bytes.size());
    for (std::size_t n = 0; n < values.size(); ++n) {
        const int code = codes.bytes[n], exponent = code >> 3 & 15, mantissa = code & 7;
        const float size = std::ldexp(exponent ? 8.f + mantissa : 2.f * mantissa, exponent - 10);
        values[n] = (code & 128 ? -size : size) * descales[n / dim / length * descale.shape[2] + n / dim % length / block];
    }
    return values;
}

std::uint16_t to_bf16(float value) {
    std::uint32_t bits;
    std::memcpy(&bits, &value, sizeof bits);
    return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

std::vector<std::uint16_t> kernel(const ExportedCase& test) {
    const auto& set = test.settings;
    if (set.at("mode") + set.at("layout") + set.at("out_layout") + set.at("out_format") != "batchbhsdbhsdbf16" ||
        set.count("q_lengths") || set.count("kv_lengths") || set.count("softcap") || test.tensors.count("bias") ||
        test.tensors.count("alibi"))
        throw std::runtime_error("this example takes full batches in bhsd, with a bf16 output and no bias");
    const auto q = dequantized(test, "q", test.number("q_block", 0));
    const auto k = dequantized(test, "k", test.number("kv_block", 0));
    const auto v = dequantized(test, "v", test.number("kv_block", 0));
    const auto &q_shape = test.tensors.at("q").shape, &v_shape = test.tensors.at("v").shape;
    const long heads = q_shape[1], queries = q_shape[2], dim = q_shape[3];
    const long group = heads / v_shape[1], keys = v_shape[2], v_dim = v_shape[3];
    const long left = test.number("mask.left", -1), right = test.number("mask.right", -1);
    const long prefix = test.number("mask.prefix", 0);
    const long offset = set.count("mask.anchor") && set.at("mask.anchor") == "top_left" ? 0 : keys - queries;
    const float scale = test.number("softmax_scale", 0);
    const auto sinks = test.tensors.count("sink") ? elements<float>(test.tensors.at("sink"))
                                                  : std::vector<float>(heads, -INFINITY);

    std::vector<std::uint16_t> out;
    for (long row = 0; row < long(q.size()) / dim; ++row) {
        const long head = row / queries, i = row % queries, first_key = head / group * keys;
        // Logits of sensible cases are small enough for double precision without a running maximum.
        double total = std::exp(double(sinks[head % heads]));
        std::vector<double> sum(v_dim);
        for (long j = 0; j < keys && (right < 0 || j <= i + offset + right); ++j) {
            if (left >= 0 && j < i + offset - left && !(j < prefix && i < keys)) continue;
            double score = 0;
            for (long d = 0; d < dim; ++d) score += q[row * dim + d] * k[(first_key + j) * dim + d];
            const double weight = std::exp(scale * score);
            total += weight;
            for (long d = 0; d < v_dim; ++d) sum[d] += weight * v[(first_key + j) * v_dim + d];
        }
        for (const double part : sum) out.push_back(to_bf16(total > 0 ? part / total : 0));
    }
    return out;
}

int main(int count, char** arguments) try {
    if (count != 3) throw std::runtime_error("usage: attention_test EXPORTED_FOLDER OUTPUT.bin");
    const ExportedCase test(arguments[1]);
    const auto out = kernel(test), expected = elements<std::uint16_t>(test.tensors.at("out"));
    std::size_t same = 0;
    for (std::size_t n = 0; n < expected.size(); ++n) same += out.at(n) == expected[n];
    std::cout << same << " of " << expected.size() << " outputs have the golden bits (evidence: "
              << test.settings.at("evidence") << ")\n";
    // Whether the others are rounding or a fault is for `lpemu check` to say.
    std::ofstream file(arguments[2], std::ios::binary);
    if (!file.write(reinterpret_cast<const char*>(out.data()), out.size() * sizeof out[0]).flush())
        throw std::runtime_error(std::string("cannot write ") + arguments[2]);
} catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 2;
}
