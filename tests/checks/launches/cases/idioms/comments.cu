// Where the ignore comment reaches.
void same_line() { k<<<1, 1>>>(); }  // gpucheck: ignore[unchecked-launch] a probe
// gpucheck: ignore
void every_rule() { k<<<1, 1>>>(); }

void above_the_name() {
  /* gpucheck: ignore[unchecked-launch]
     The caller polls. */
  k<float>
      <<<1, 1>>>();
}

void last_line() {
  k<<<1, 1>>>(a,
              b);  // GPUCHECK: ignore[Unchecked-Launch]
}

#define QUIET(n)                             \
  /* gpucheck: ignore[unchecked-launch] */   \
  k<<<n, 1>>>();

void belongs_to_the_line_before() {
  work();  // gpucheck: ignore[unchecked-launch]
  k<<<1, 1>>>();  // expect: unchecked-launch
}

void too_far_above() {
  // gpucheck: ignore[unchecked-launch]

  k<<<1, 1>>>();  // expect: unchecked-launch
}

void not_the_next_launch() {
  a<<<1, 1>>>();  // gpucheck: ignore[unchecked-launch]
  b<<<1, 1>>>();  // expect: unchecked-launch
}

void in_a_string() { k<<<1, 1>>>("// gpucheck: ignore"); }  // expect: unchecked-launch
void misspelt() { k<<<1, 1>>>(); }  /* expect: unchecked-launch */ // gpucheck: ignore[uncheked-launch]
