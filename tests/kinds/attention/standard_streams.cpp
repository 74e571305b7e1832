// Writes, as raw doubles, what the C++ library's own engines and distributions give.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <string>

int main(int, char** argv) {
    const std::string kind = argv[1];
    const unsigned seed = std::strtoul(argv[2], nullptr, 10);
    const int count = std::atoi(argv[3]);
    const float a = std::strtof(argv[4], nullptr), b = std::strtof(argv[5], nullptr);
    std::mt19937 mersenne(seed);
    std::minstd_rand minimal(seed);
    std::uniform_real_distribution<float> uniform(a, b);
    std::normal_distribution<float> normal(a, std::sqrt(std::fabs(b)));
    std::uniform_int_distribution<std::size_t> whole(0, std::size_t(std::fabs(b)));
    for (int n = 0; n < count; ++n) {
        double value = std::cos(double(n));
        if (kind == "uniform") value = uniform(minimal);
        if (kind == "integer") value = std::round(uniform(mersenne));
        if (kind == "normal") value = normal(mersenne);
        if (kind == "whole") value = whole(mersenne);
        if (kind == "words") value = mersenne();
        std::fwrite(&value, sizeof value, 1, stdout);
    }
}
