// An iterator chain, all of which is inlined into one function.
fn weigh(value: usize) -> usize {
    std::hint::black_box(value) * 3
}

fn main() {
    let count = std::env::args().count() * 50;
    let sum: usize = (0..count).map(weigh).filter(|value| value % 2 == 0).sum();
    println!("{sum}");
}
