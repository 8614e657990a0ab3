int answer(void)
{
    volatile int total = 0;

    for (int i = 0; i < ANSWER; i++)
        total += ANSWER > 1 && i % 2 ? 1 : total >= 0;
    return total;
}
