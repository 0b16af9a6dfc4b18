// What every group of cases uses: a context with registered memory, and queue pairs.
#include "../rules.h"

#include <sys/mman.h>

enum { PAGE = 4096, HALF = 4 * PAGE, GRH = 40, QKEY = 0x1234, BLANK = 0xee };
enum { REMOTE = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC };
enum { ALL_ACCESS = IBV_ACCESS_LOCAL_WRITE | REMOTE };

static struct ibv_context *context;
static struct ibv_device_attr limits;
static struct ibv_port_attr port;
static struct ibv_pd *pd;
static struct ibv_mr *mr;
// `out` counts up from 0, and `in` starts blank. They are the two halves of `mr`.
static _Alignas(PAGE) uint8_t out[2 * HALF];
static uint8_t *const in = out + HALF;

static const enum ibv_qp_type types[] = {IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD};
static const char *const type_names[] = {[IBV_QPT_RC] = "RC", [IBV_QPT_UC] = "UC", [IBV_QPT_UD] = "UD"};

// Reports a call that returns null when it fails.
#define MADE(name, call) (errno = 0, made(name, call))
static void made(const char *name, const void *object)
{
	say(name, object ? "ok" : errno ? error_name(errno) : "null");
}

static void bytes(const char *name, const uint8_t *from, int count)
{
	char all[2 * count + 1];
	for (int i = 0; i < count; i++)
		sprintf(all + 2 * i, "%02x", from[i]);
	say(name, all);
}

static struct ibv_context *open_device(void)
{
	struct ibv_device **list = ibv_get_device_list(NULL);
	MUST(list && *list);
	struct ibv_context *opened = ibv_open_device(*list);
	MUST(opened);
	ibv_free_device_list(list);
	return opened;
}

static void open_context(void)
{
	context = open_device();
	MUST(!ibv_query_device(context, &limits) && !ibv_query_port(context, 1, &port));
	MUST(port.state == IBV_PORT_ACTIVE);
	for (int i = 0; i < HALF; i++)
		out[i] = i, in[i] = BLANK;
	MUST(pd = ibv_alloc_pd(context));
	MUST(mr = ibv_reg_mr(pd, out, sizeof out, ALL_ACCESS));
}

static struct ibv_cq *new_cq(int size)
{
	struct ibv_cq *cq = ibv_create_cq(context, size, NULL, NULL, 0);
	MUST(cq);
	return cq;
}

static struct ibv_srq *new_srq(void)
{
	struct ibv_srq *srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {15, 2, 0}});
	MUST(srq);
	return srq;
}

static struct ibv_qp_init_attr usual_init(enum ibv_qp_type type, struct ibv_cq *cq)
{
	return (struct ibv_qp_init_attr){.send_cq = cq, .recv_cq = cq, .cap = {16, 16, 3, 3, 32}, .qp_type = type};
}

static struct ibv_qp *qp_from(struct ibv_qp_init_attr init)
{
	struct ibv_qp *qp = ibv_create_qp(pd, &init);
	MUST(qp);
	return qp;
}

// Makes a queue pair with a CQ of its own.
static struct ibv_qp *new_qp(enum ibv_qp_type type)
{
	return qp_from(usual_init(type, new_cq(100)));
}

// Gives a valid value for every attribute.
static struct ibv_qp_attr usual_attr(enum ibv_qp_state state, uint32_t peer)
{
	struct ibv_ah_attr path = {.dlid = port.lid, .port_num = 1};
	return (struct ibv_qp_attr){
		.qp_state = state, .path_mtu = IBV_MTU_1024, .qkey = QKEY, .rq_psn = 77, .sq_psn = 77,
		.dest_qp_num = peer, .qp_access_flags = REMOTE, .ah_attr = path, .alt_ah_attr = path,
		.max_rd_atomic = 2, .max_dest_rd_atomic = 2, .min_rnr_timer = 1, .port_num = 1, .timeout = 18,
		.retry_cnt = 6, .rnr_retry = 5, .alt_port_num = 1, .alt_timeout = 17,
	};
}

// Gives the attributes that the usual step up to `state` requires.
static int required(enum ibv_qp_type type, enum ibv_qp_state state)
{
	int rc = type == IBV_QPT_RC ? ~0 : 0, ud = type == IBV_QPT_UD ? ~0 : 0;
	switch (state) {
	case IBV_QPS_INIT:
		return IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | (ud ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS);
	case IBV_QPS_RTR:
		return IBV_QP_STATE | (~ud & (IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN)) |
		       (rc & (IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
	case IBV_QPS_RTS:
		return IBV_QP_STATE | IBV_QP_SQ_PSN |
		       (rc & (IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC));
	default:
		return IBV_QP_STATE;
	}
}

static int move(struct ibv_qp *qp, enum ibv_qp_state state)
{
	return ibv_modify_qp(qp, &(struct ibv_qp_attr){.qp_state = state}, IBV_QP_STATE);
}

// Takes a queue pair from RESET through each state up to `last`, which is at most SQD.
static void raise_with(struct ibv_qp *qp, enum ibv_qp_state last, struct ibv_qp_attr attr)
{
	for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= last; attr.qp_state++)
		MUST(!ibv_modify_qp(qp, &attr, required(qp->qp_type, attr.qp_state)));
}

static void raise_to(struct ibv_qp *qp, enum ibv_qp_state last, struct ibv_qp *peer)
{
	raise_with(qp, last, usual_attr(last, peer->qp_num));
}

static struct ibv_qp_attr query(struct ibv_qp *qp)
{
	struct ibv_qp_attr attr = {0};
	MUST(!ibv_query_qp(qp, &attr, (IBV_QP_DEST_QPN << 1) - 1, &(struct ibv_qp_init_attr){0}));
	return attr;
}

static void state(const char *name, struct ibv_qp *qp)
{
	say(name, state_names[query(qp).qp_state]);
}

// Most cases send from `a` to `b`. `ah` is the path for a datagram.
static struct ibv_qp *a, *b;
static struct ibv_ah *ah;

static void join(struct ibv_qp *sender, struct ibv_qp *receiver)
{
	a = sender, b = receiver;
	raise_to(a, IBV_QPS_RTS, b);
	raise_to(b, IBV_QPS_RTS, a);
	MUST(ah = ibv_create_ah(pd, &(struct ibv_ah_attr){.dlid = port.lid, .port_num = 1}));
	memset(in, BLANK, HALF);
}

static void new_pair(enum ibv_qp_type type)
{
	struct ibv_qp *sender = new_qp(type);
	join(sender, new_qp(type));
}

static struct ibv_sge segment(const uint8_t *at, uint32_t length)
{
	return (struct ibv_sge){(uintptr_t)at, length, mr->lkey};
}

// Gives a signalled request from `a`, with one segment. RDMA and atomics aim at `in`.
static struct ibv_send_wr request(uint64_t id, enum ibv_wr_opcode opcode, struct ibv_sge *sge)
{
	struct ibv_send_wr wr = {.wr_id = id, .sg_list = sge, .num_sge = 1, .opcode = opcode,
				 .send_flags = IBV_SEND_SIGNALED, .imm_data = htonl(0x01020304)};
	if (a->qp_type == IBV_QPT_UD)
		wr.wr.ud.ah = ah, wr.wr.ud.remote_qpn = b->qp_num, wr.wr.ud.remote_qkey = QKEY;
	else if (opcode == IBV_WR_ATOMIC_CMP_AND_SWP || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
		wr.wr.atomic.remote_addr = (uintptr_t)in, wr.wr.atomic.rkey = mr->rkey;
	else
		wr.wr.rdma.remote_addr = (uintptr_t)in, wr.wr.rdma.rkey = mr->rkey;
	return wr;
}

static void post(struct ibv_send_wr wr)
{
	MUST(!ibv_post_send(a, &wr, &(struct ibv_send_wr *){0}));
}

static void send_with(uint64_t id, unsigned flags)
{
	struct ibv_sge sge = segment(out, 8);
	struct ibv_send_wr wr = request(id, IBV_WR_SEND, &sge);
	wr.send_flags = flags;
	post(wr);
}

static int try_receive(struct ibv_qp *qp, uint64_t id, uint32_t length)
{
	struct ibv_sge sge = segment(in, length);
	struct ibv_recv_wr wr = {id, NULL, &sge, 1}, *bad;
	return qp->srq ? ibv_post_srq_recv(qp->srq, &wr, &bad) : ibv_post_recv(qp, &wr, &bad);
}

static void receive(uint64_t id)
{
	MUST(!try_receive(b, id, PAGE));
}

static int poll_for(struct ibv_cq *cq, struct ibv_wc *wc, int timeout_ms)
{
	int count;
	while (!(count = ibv_poll_cq(cq, 1, wc)) && timeout_ms--)
		usleep(1000);
	return count;
}

static const char *name_of(uint32_t qpn)
{
	return a && qpn == a->qp_num ? "a" : b && qpn == b->qp_num ? "b" : "another";
}

// Describes the fields that ibv_poll_cq(3) defines for this kind of completion.
static const char *describe(const struct ibv_wc *wc)
{
	const char *all = text("%lu on %s, %s", wc->wr_id, name_of(wc->qp_num), ibv_wc_status_str(wc->status));
	if (wc->status)
		return all;
	all = text("%s, opcode %d, flags %d", all, wc->opcode, wc->wc_flags);
	if (wc->opcode != IBV_WC_SEND && wc->opcode != IBV_WC_RDMA_WRITE)
		all = text("%s, %u bytes", all, wc->byte_len);
	bool has_immediate = wc->opcode & IBV_WC_RECV && wc->wc_flags & IBV_WC_WITH_IMM;
	return has_immediate ? text("%s, immediate %x", all, ntohl(wc->imm_data)) : all;
}

// Reports the next `count` completions, and returns the last. With 0, it reports that none comes.
static struct ibv_wc completions(const char *name, struct ibv_cq *cq, int count)
{
	struct ibv_wc wc = {0};
	for (int i = 0; i < (count ?: 1); i++) {
		int polled = poll_for(cq, &wc, count ? PATIENCE_MS : QUIET_MS);
		say(count > 1 ? text("%s, %d", name, i + 1) : name, polled > 0 ? describe(&wc) : polled ? "error" : "none");
	}
	return wc;
}

// Waits for a request to succeed, when that is not what the case is about.
static void finish(struct ibv_cq *cq)
{
	struct ibv_wc wc;
	MUST(poll_for(cq, &wc, PATIENCE_MS) == 1 && !wc.status);
}

// Reports the next event of a queue, and whether it names `object`. Null means that none should come.
static void event(const char *name, const void *object)
{
	struct ibv_async_event got;
	while (is_readable(context->async_fd, object ? PATIENCE_MS : QUIET_MS)) {
		MUST(!ibv_get_async_event(context, &got));
		ibv_ack_async_event(&got);
		// The subnet manager causes a port's events whenever it likes.
		if ((got.event_type >= IBV_EVENT_PORT_ACTIVE && got.event_type <= IBV_EVENT_SM_CHANGE) ||
		    got.event_type >= IBV_EVENT_CLIENT_REREGISTER)
			continue;
		return say(name, text("%s%s", ibv_event_type_str(got.event_type), got.element.qp == object ? "" : ", of another"));
	}
	say(name, "none");
}
