// Functions whose names are awkward to look up.
extern "C" int in_library(int);

namespace shapes {
__attribute__((noinline)) int area(int side) { return side * side; }
__attribute__((noinline)) int area(int width, int height) { return width * height; }
}

extern "C" {
__attribute__((noinline)) int named(int value) { return value + 1; }
static int picked_plain(int value) { return value + 2; }
static int (*pick())(int) { return picked_plain; }
int picked(int) __attribute__((ifunc("pick")));
}

int main(int argc, char **)
{
    return shapes::area(argc) + shapes::area(argc, 2) + named(argc) + picked(argc) +
           in_library(argc);
}
