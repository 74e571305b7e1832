// Reads a folder that `lpemu export` wrote. It needs only C++17, on a little-endian machine.
#pragma once

#include <cstddef>
#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

struct Tensor {
    std::string format;
    std::size_t pitch = 0;  // Bytes from one row to the next.
    std::vector<std::size_t> shape;
    std::vector<char> bytes;  // Ready to be copied to a device.
};

struct ExportedCase {
    std::map<std::string, Tensor> tensors;
    // The other lines of the manifest, such as "mask.left" -> "128". What a case lacks has no line.
    std::map<std::string, std::string> settings;

    explicit ExportedCase(const std::filesystem::path& folder) {
        std::ifstream manifest(folder / "manifest.txt");
        if (!manifest) throw std::runtime_error("cannot read " + (folder / "manifest.txt").string());
        for (std::string line, key; std::getline(manifest, line);) {
            std::istringstream words(line);
            words >> key >> std::ws;
            if (key == "tensor") read_tensor(folder, words);
            else std::getline(words, settings[key]);
        }
    }

    double number(const std::string& key, double otherwise) const {
        return settings.count(key) ? std::stod(settings.at(key)) : otherwise;
    }

private:
    void read_tensor(const std::filesystem::path& folder, std::istream& words) {
        std::string name, file;
        words >> name >> file;
        Tensor& tensor = tensors[name];
        words >> tensor.format >> tensor.pitch;
        for (std::size_t extent; words >> extent;) tensor.shape.push_back(extent);
        std::size_t size = tensor.pitch;
        for (std::size_t axis = 0; axis + 1 < tensor.shape.size(); ++axis) size *= tensor.shape[axis];
        if (std::filesystem::file_size(folder / file) != size) throw std::runtime_error(file + " has the wrong size");
        tensor.bytes.resize(size);
        if (!std::ifstream(folder / file, std::ios::binary).read(tensor.bytes.data(), size))
            throw std::runtime_error("cannot read " + file);
    }
};
