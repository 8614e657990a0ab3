// An iterator chain, all of which is inlined into one function.
fn weigh(value: usize) -> usize {
    3 * unsafe { std::ptr::read_volatile(&value) }
}

fn main() {
    let count = std::env::args().count() * 50;
    let sum: usize = (0..count).map(weigh).filter(|value| value % 2 == 0).sum();
    println!("{sum}");
}
