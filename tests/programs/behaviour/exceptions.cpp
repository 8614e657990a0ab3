#include <cstdio>
#include <stdexcept>

struct Guard {
	int level;
	~Guard() { std::printf("unwound %d\n", level); }
};

static void descend(int level)
{
	Guard guard{level};
	if (level > 0)
		descend(level - 1);
	if (!level)
		throw std::runtime_error("the bottom");
}

int main()
{
	try {
		descend(3);
	} catch (const std::exception &error) {
		std::printf("caught %s\nok\n", error.what());
	}
}
