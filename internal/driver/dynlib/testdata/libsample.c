// A small library for the loader's tests. Compile it with -DRELEASE=N and sample.map.
int sample_release(void) { return RELEASE; }
int sample_negate(int x) { return -x; }
int sample_store(int *out, int value) { return *out = value, 0; }
const char *sample_text(int which) { return which ? "one" : 0; }

// Each argument is one decimal digit of the result, so one that is lost or misplaced shows.
int sample_digits(long *out, int a, long b, int c, long d, int e, long f, int g, long h, int i, long j, int k) {
  long digits[] = {a, b, c, d, e, f, g, h, i, j, k};
  for (int n = 0; n < 11; n++) *out = *out * 10 + digits[n];
  return 0;
}

int old_abi(void) { return 1; }
int new_abi(void) { return 2; }
__asm__(".symver old_abi, sample_abi@SAMPLE_1");
__asm__(".symver new_abi, sample_abi@@SAMPLE_2");
