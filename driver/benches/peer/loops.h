/*
 * The whole-message loops. loops.c runs them on libmthca, and driver/compat/benches/loops.c on
 * mthca-compat. Include it once, after harness.h.
 *
 *   loop-inline   32-byte inline sends, one at a time; every 64th is signalled and polled
 *   loop-batch16  lists of 16 sends from a ring of buffers; the last of each is signalled and polled
 *   loop-write    signalled RDMA writes from a ring of buffers, one at a time, polled 16 to a call
 *   loop-receive  poll 16 receives, read the first word of each, repost them as one list
 *   loop-rpc      poll one; for a request, read it, repost it and reply as in loop-inline
 */
#include <immintrin.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

enum { SIGNAL_EVERY = 64, LKEY = 0x2600 };
static uint64_t buffers[OPS][8] __attribute__((aligned(64))), sum;
static struct ibv_sge sges[BATCH];

/* Completes OPS sends, of which every `every`th was signalled. */
static void complete_sends(enum op op, int every)
{
	for (int n = 0; n < OPS; n += every) {
		card.sq.next += every - 1;
		card_complete(op, 1);
	}
}

static inline int send_inline(uint64_t n)
{
	struct ibv_send_wr *bad;

	send_wr[0].wr_id = n;
	send_wr[0].send_flags = IBV_SEND_INLINE | ((n + 1) % SIGNAL_EVERY ? 0 : IBV_SEND_SIGNALED);
	return ibv_post_send(qp, send_wr, &bad);
}

static inline void repost(const struct ibv_wc *done, int count)
{
	struct ibv_recv_wr *bad;

	for (int i = 0; i < count; i++) {
		CHECK(done[i].status == IBV_WC_SUCCESS);
		sum += buffers[done[i].wr_id][0];
		recv_wr[i].wr_id = done[i].wr_id;
		sges[i].addr = (uintptr_t)buffers[done[i].wr_id];
	}
	CHECK(!ibv_post_recv(qp, recv_wr, &bad));
}

static inline void reap(int count)
{
	for (int got; count; count -= got) {
		CHECK((got = ibv_poll_cq(cq, count < BATCH ? count : BATCH, wc)) > 0);
		for (int i = 0; i < got; i++)
			CHECK(wc[i].status == IBV_WC_SUCCESS);
	}
}

static inline __attribute__((always_inline)) void post_buffers(int batch)
{
	struct ibv_send_wr *bad;

	for (int n = 0; n < OPS; n += batch) {
		for (int i = 0; i < batch; i++) {
			send_wr[i].wr_id = n + i;
			sges[i].addr = (uintptr_t)buffers[n + i];
		}
		CHECK(!ibv_post_send(qp, send_wr, &bad));
	}
}

/* Each ends the last round's requests, if there was one, and posts the next. */
static NOINLINE void timed_inline(int round)
{
	reap(round ? OPS / SIGNAL_EVERY : 0);
	for (int n = 0; n < OPS; n++)
		CHECK(!send_inline(n));
}

static NOINLINE void timed_batch(int round) { reap(round ? OPS / BATCH : 0); post_buffers(BATCH); }
static NOINLINE void timed_write(int round) { reap(round ? OPS : 0); post_buffers(1); }

static NOINLINE void timed_receive(int round)
{
	for (int n = 0; n < OPS; n += BATCH) {
		CHECK(ibv_poll_cq(cq, BATCH, wc) == BATCH);
		repost(wc, BATCH);
	}
}

static NOINLINE void timed_rpc(int round)
{
	for (int n = 0; n < OPS;) {
		CHECK(ibv_poll_cq(cq, 1, wc) == 1 && wc[0].status == IBV_WC_SUCCESS);
		if (wc[0].opcode == IBV_WC_RECV) {
			repost(wc, 1);
			CHECK(!send_inline(n++));
		}
	}
}

enum cache { WARM, COLD, TWO_CORES };
struct loop { struct bench shape; int signal_every, receives; void (*run)(int); enum cache cache; };
static const struct loop warm_loops[] = {
	{ { "loop-inline", INLINE, POST, 1 }, SIGNAL_EVERY, 0, timed_inline },
	{ { "loop-batch16", SEND, POST, BATCH }, BATCH, 0, timed_batch },
	{ { "loop-write", WRITE, POST, 1 }, 1, 0, timed_write },
	{ { "loop-receive", RECV, POST, BATCH }, 0, 1, timed_receive },
	{ { "loop-rpc", INLINE, POST, 1 }, SIGNAL_EVERY, 1, timed_rpc },
};

/* Evicts what DMA would have written: the CQEs from `first` on, and the payloads. */
static void evict(unsigned first)
{
	while (first != card.cq.next)
		_mm_clflush(slot(&card.cq, first++));
	for (int n = 0; n < OPS; n++)
		_mm_clflush(buffers[n]);
	_mm_mfence();
}

static atomic_int posted __attribute__((aligned(128))), polled __attribute__((aligned(128)));

static void pin_to(int cpu)
{
	cpu_set_t cpus;

	CPU_ZERO(&cpus);
	CPU_SET(cpu, &cpus);
	CHECK(!sched_setaffinity(0, sizeof cpus, &cpus));
}

static void wait_for(atomic_int *rounds, int count)
{
	while (atomic_load_explicit(rounds, memory_order_acquire) < count)
		_mm_pause();
}

/* The poster may be a round ahead, so the two threads work on one ring at once. */
static void *poster(void *times)
{
	double *samples = times;

	pin_to(0);
	for (int r = 0; r < ROUNDS; r++) {
		wait_for(&polled, r - 1);
		TIME(r, post_buffers(1));
		atomic_store_explicit(&posted, r + 1, memory_order_release);
	}
	return NULL;
}

static void *poller(void *times)
{
	double *samples = times;

	pin_to(1);
	for (int r = 0; r < ROUNDS; r++) {
		wait_for(&posted, r + 1);
		complete_sends(WRITE, 1);
		TIME(r, reap(OPS));
		atomic_store_explicit(&polled, r + 1, memory_order_release);
	}
	return NULL;
}

static void on_two_cores(double *samples)
{
	double polls[ROUNDS];
	pthread_t a, b;

	posted = polled = 0;
	CHECK(!pthread_create(&a, NULL, poster, samples) && !pthread_create(&b, NULL, poller, polls));
	CHECK(!pthread_join(a, NULL) && !pthread_join(b, NULL));
	for (int r = 0; r < ROUNDS; r++)
		samples[r] += polls[r];
}

NOINLINE void measure_loop(const struct loop *l, double *samples)
{
	int batch = l->shape.batch;

	for (int i = 0; i < batch; i++) {
		sges[i] = (struct ibv_sge){ 0, LEN, LKEY };
		recv_wr[i].sg_list = &sges[i];
		if (l->shape.op != INLINE)
			send_wr[i].sg_list = &sges[i];
		send_wr[i].send_flags = i + 1 == batch ? IBV_SEND_SIGNALED : 0;
	}
	for (int n = 0; l->receives && n < OPS; n += batch) {
		for (int i = 0; i < batch; i++)
			wc[i] = (struct ibv_wc){ .wr_id = n + i };
		repost(wc, batch);
	}
	if (l->cache == TWO_CORES) {
		on_two_cores(samples);
		return;
	}
	for (int r = 0; r < ROUNDS; r++) {
		unsigned first = card.cq.next;

		if (r && l->signal_every)
			complete_sends(l->shape.op, l->signal_every);
		if (l->receives)
			card_complete(RECV, OPS);
		if (l->cache == COLD)
			evict(first);
		TIME(r, l->run(r));
	}
}
