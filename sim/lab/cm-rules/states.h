// Each call in each state of an identifier.

enum state {
	BOUND, LISTENING, RESOLVED, ROUTED, REQ_SENT, REQ_RCVD, REP_SENT, REP_RCVD, ESTABLISHED, DISCONNECTED,
	REJECTING, REJECTED, STATES
};
static const char *const id_state_names[] = {
	"bound", "listening", "resolved", "routed", "REQ sent", "REQ received", "REP sent", "REP received",
	"established", "disconnected", "rejecting", "rejected",
};

static struct rdma_cm_id *id_in(enum state state)
{
	if (state == BOUND || state == RESOLVED) {
		struct rdma_cm_id *id = bound(RDMA_PS_TCP, own);
		MUST(state == BOUND || (!rdma_resolve_addr(id, NULL, AT(own, htons(7000)), PATIENCE_MS) && hear(NULL, id)));
		return id;
	}
	struct rdma_cm_id *listener = listening(RDMA_PS_TCP);
	if (state == LISTENING)
		return listener;
	struct rdma_cm_id *client = routed_to(listener);
	if (state == ROUTED)
		return client;
	struct rdma_cm_id *server = requested(client, listener);
	if (state == REQ_SENT || state == REQ_RCVD)
		return state == REQ_SENT ? client : server;
	if (state == REJECTING || state == REJECTED) {
		MUST(!rdma_reject(server, NULL, 0) && is_readable(client->channel->fd, PATIENCE_MS));
		return state == REJECTED ? client : server;
	}
	MUST(!rdma_accept(server, offer(0)) && hear(NULL, client));
	if (state == REP_SENT || state == REP_RCVD)
		return state == REP_SENT ? server : client;
	MUST(!rdma_establish(client) && hear(NULL, server));
	MUST(state == ESTABLISHED || (!rdma_disconnect(server) && hear(NULL, client)));
	return client;
}

// Prints the mask, and the attributes that do not change from run to run.
static void show_qp_attr(const char *name, struct rdma_cm_id *id, enum ibv_qp_state state)
{
	struct ibv_qp_attr a = {.qp_state = state};
	int mask;
	if (rdma_init_qp_attr(id, &a, &mask))
		return called(name, -1);
#define IF_SET(bit, field) (mask & IBV_QP_##bit ? (int)a.field : -1)
	say(name, text("mask %x, access %d, Q_Key %d, MTU %d, serves %d, starts %d, timeout %d, retries %d and %d", mask,
		IF_SET(ACCESS_FLAGS, qp_access_flags), IF_SET(QKEY, qkey), IF_SET(PATH_MTU, path_mtu),
		IF_SET(MAX_DEST_RD_ATOMIC, max_dest_rd_atomic), IF_SET(MAX_QP_RD_ATOMIC, max_rd_atomic),
		IF_SET(TIMEOUT, timeout), IF_SET(RETRY_CNT, retry_cnt), IF_SET(RNR_RETRY, rnr_retry)));
}

// A call may change the state even if it fails, so the next call gets a new identifier.
#define TRY(what, call) \
	do { \
		int result = call; \
		called(text(what " when %s", name), result); \
		destroy_all(); \
		id = id_in(state); \
	} while (0)

static void states(void)
{
	for (enum state state = 0; state < STATES; state++) {
		const char *name = id_state_names[state];
		struct rdma_cm_id *id = id_in(state);
		for (enum ibv_qp_state to = IBV_QPS_INIT; to <= IBV_QPS_RTS; to++)
			show_qp_attr(text("attributes for %s when %s", state_names[to], name), id, to);
		called(text("bind when %s", name), rdma_bind_addr(id, AT(own, 0)));
		called(text("join when %s", name), rdma_join_multicast(id, AT(any, 0), NULL));
		called(text("AFONLY when %s", name), set_flag(id, RDMA_OPTION_ID_AFONLY, 1));
		called(text("REUSEADDR off when %s", name), set_flag(id, RDMA_OPTION_ID_REUSEADDR, 0));
		called(text("REUSEADDR on when %s", name), set_flag(id, RDMA_OPTION_ID_REUSEADDR, 1));
		TRY("listen", rdma_listen(id, 1));
		TRY("resolve address", rdma_resolve_addr(id, NULL, AT(own, 0), PATIENCE_MS));
		TRY("resolve route", rdma_resolve_route(id, PATIENCE_MS));
		TRY("connect", rdma_connect(id, offer(0)));
		// Each of these would send a REJ while our own message awaits its answer. Linux goes on
		// repeating that message, and destroying the identifier then blocks for over a minute.
		if (state != REQ_SENT && state != REP_SENT) {
			TRY("accept", rdma_accept(id, offer(0)));
			TRY("reject", rdma_reject(id, NULL, 0));
			TRY("establish", rdma_establish(id));
		}
		TRY("notify", rdma_notify(id, IBV_EVENT_COMM_EST));
		called(text("disconnect when %s", name), rdma_disconnect(id));
		destroy_all();
	}
}
