/* Built with -DNAME, so that two of these have other functions at the same addresses. */
long NAME(void)
{
    return sizeof __func__;
}

long run(void)
{
    return NAME() + 1;
}
