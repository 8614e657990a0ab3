// Virtual tail calls, and the standard library's inlined calls.
#include <algorithm>
#include <map>
#include <vector>

#define KEEP __attribute__((noipa))

static volatile long sink;

KEEP void work(std::vector<int> &values)
{
    std::map<int, int> counts;
    for (int value : values)
        counts[value % 7]++;
    sink = counts.size();
}

struct Stage {
    virtual void run(std::vector<int> &values) = 0;
};

struct Sorter : Stage {
    KEEP void run(std::vector<int> &values) override
    {
        std::sort(values.begin(), values.end());
        work(values);
    }
};

KEEP void handle(Stage &stage, std::vector<int> &values)
{
    stage.run(values);
}

int main()
{
    Sorter sorter;
    std::vector<int> values;
    for (int round = 0; round < 40; round++)
        values.push_back(round * 7919 % 101), handle(sorter, values);
}
