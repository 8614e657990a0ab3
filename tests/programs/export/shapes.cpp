// Templates, virtual calls and an exception. Prints how often it called each function.
#include <cstdio>

#define KEEP __attribute__((noipa))

static long pairs, areas, checks;

template <typename First, typename Second> KEEP long pair(First first, Second second) {
    pairs++;
    return first + second;
}

struct Shape {
    virtual long area(long scale) const = 0;
};

struct Square : Shape {
    KEEP long area(long scale) const override {
        areas++;
        return pair(scale, 2) * pair(1, scale);
    }
};

KEEP long check(long area, long most) {
    checks++;
    if (area > most)
        throw area;
    return area;
}

int main() {
    Square square;
    const Shape *volatile shape = &square;
    volatile long total = 0;
    for (long scale = 0; scale < 10; scale++) {
        try {
            total = total + check(shape->area(scale), 60);
        } catch (long) {
            total = 0;
        }
    }
    std::printf("{\"long pair<long, int>(long, int)\": %ld, \"Square::area(long) const\": %ld, "
                "\"check(long, long)\": %ld}\n", pairs / 2, areas, checks);
}
