// Inlined templates, methods and lambdas, some of which other files could not call.
#include <algorithm>
#include <cstdio>
#include <vector>

namespace shop
{
volatile int sink;

struct Basket {
    std::vector<int> prices;
    void add(int price)
    {
        prices.push_back(price + sink);
    }
};

namespace
{
struct Till {
    static int ring(int price)
    {
        return sink = price * 3 + sink;
    }
};
} // namespace
} // namespace shop

int main(int argc, char **)
{
    shop::Basket basket;
    for (int price = 0; price < 20 * argc; price++)
        basket.add(shop::Till::ring(price));
    auto dear = [](int price) { return price > shop::sink; };
    std::printf("%td\n", std::count_if(basket.prices.begin(), basket.prices.end(), dear));
}
