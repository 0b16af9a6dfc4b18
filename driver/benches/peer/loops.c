/*
 * What a whole message costs a libibverbs + libmthca application: post, poll and buffer reuse
 * together, in the loops that tuned programs run. The mock and the method are libmthca-bench.c's.
 *
 * Build:  cc -O2 -pthread loops.c -libverbs
 * Usage:  loops [--uncached] [--passes N]
 * Output: generation <TAB> case <TAB> median ns per message
 *
 * It runs the five loops of loops.h, or with --uncached these two:
 *
 *   loop-rpc-cold      loop-rpc, with the CQEs and the payloads out of the cache, as after DMA
 *   loop-write-2cores  loop-write, with the poller on another core; the time is that of both cores
 */
#define main single_operations
#include "libmthca-bench.c"
#undef main

#include "loops.h"

static const struct loop uncached_loops[] = {
	{ { "loop-rpc-cold", INLINE, POST, 1 }, SIGNAL_EVERY, 1, timed_rpc, COLD },
	{ { "loop-write-2cores", WRITE, POST, 1 }, 1, 0, NULL, TWO_CORES },
};

int main(int argc, char **argv)
{
	int uncached = argc > 1 && !strcmp(argv[1], "--uncached");
	const struct loop *loops = uncached ? uncached_loops : warm_loops;
	unsigned count = uncached ? COUNT(uncached_loops) : COUNT(warm_loops);

	argc -= uncached;
	argv += uncached;
	int passes = argc == 1 ? 200 : argc == 3 && !strcmp(argv[1], "--passes") ? atoi(argv[2]) : 0;
	if (passes < 1 || passes > 10000)
		errx(2, "usage: [--uncached] [--passes 1..10000]");

	size_t n = passes * ROUNDS;
	double (*samples)[count][n] = calloc(COUNT(gens), sizeof *samples);
	struct ibv_device **list = mock_devices();
	CHECK(samples);

	for (int pass = 0; pass < passes; pass++)
		for (unsigned g = 0; g < COUNT(gens); g++) {
			struct ibv_context *ctx = NULL;
			for (struct ibv_device **d = list; *d; d++)
				if (atoi(ibv_get_device_name(*d) + strlen("mthca")) == (int)g)
					ctx = ibv_open_device(*d);
			CHECK(ctx && (pd = ibv_alloc_pd(ctx)));
			for (unsigned c = 0; c < count; c++) {
				setup(&loops[c].shape);
				measure_loop(&loops[c], &samples[g][c][pass * ROUNDS]);
				teardown();
			}
			CHECK(!ibv_dealloc_pd(pd) && !ibv_close_device(ctx));
			kernel.fd = -1;
		}

	for (unsigned g = 0; g < COUNT(gens); g++)
		for (unsigned c = 0; c < count; c++) {
			qsort(samples[g][c], n, sizeof(double), by_value);
			printf("%s\t%s\t%.2f\n", gens[g].name, loops[c].shape.name, samples[g][c][n / 2] / OPS);
		}
	return sum != 0;	/* keeps the reads; the buffers hold zeros */
}
