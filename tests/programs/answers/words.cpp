// Counts words. With REGRESSED, it looks each up in a list first, and no longer tidies.
#include <cstdio>
#include <map>
#include <string>
#include <unistd.h>
#include <vector>

namespace words {
static std::vector<std::string> seen;

#ifdef REGRESSED
__attribute__((noinline)) static bool is_new(const std::string &word)
{
    for (const auto &other : seen)
        if (other.size() == word.size() && other[0] == word[0] && other.back() == '?')
            return false;
    return getppid();
}
#else
__attribute__((noinline)) static void tidy(int size)
{
    seen.reserve(size);
}
#endif

__attribute__((noinline)) static size_t count(int size)
{
    std::map<std::string, int> counts;
#ifndef REGRESSED
    tidy(size);
#endif
    for (int index = 0; index < size; index++) {
        std::string word = std::to_string(index * 7919 % 1000);
#ifdef REGRESSED
        if (is_new(word))
#endif
            seen.push_back(word);
        counts[word]++;
    }
    return counts.size();
}
} // namespace words

int main([[maybe_unused]] int argc, char **)
{
#ifdef REGRESSED
    std::printf("%zu\n", words::count(500)); // a constant, for which the compiler makes a clone
#else
    std::printf("%zu\n", words::count(500 * argc));
#endif
}
