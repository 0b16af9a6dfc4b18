// What every group of cases uses: identifiers, the steps of a handshake, and ways to print events.
#include "../rules.h"

#include <rdma/rdma_cma.h>

// How long librdmacm gets for an address that nobody has.
enum { ABSENT_MS = 300 };

static struct in_addr own, absent;
static const struct in_addr any;
// Private data, which counts up from 1.
static uint8_t pattern[255];
// What destroy_all will destroy.
static struct rdma_cm_id *ids[64];
static struct rdma_event_channel *channels[64];
static size_t id_count, channel_count;

// The port is in network byte order.
#define AT(ip, port) ((struct sockaddr *)&(struct sockaddr_in){AF_INET, port, ip, {0}})

// Reports a call that returns -1 when it fails.
static void called(const char *name, int result)
{
	status(name, result == -1 ? errno : result);
}

static struct rdma_cm_id *keep(struct rdma_cm_id *id)
{
	MUST(id_count < COUNT(ids));
	return ids[id_count++] = id;
}

static void destroy(struct rdma_cm_id *id)
{
	for (size_t i = 0; i < id_count; i++)
		if (ids[i] == id)
			ids[i] = NULL;
	rdma_destroy_ep(id);
}

static void destroy_all(void)
{
	for (; id_count; id_count--)
		if (ids[id_count - 1])
			rdma_destroy_ep(ids[id_count - 1]);
	while (channel_count)
		rdma_destroy_event_channel(channels[--channel_count]);
}

static struct rdma_event_channel *new_channel(void)
{
	MUST(channel_count < COUNT(channels) && (channels[channel_count] = rdma_create_event_channel()));
	return channels[channel_count++];
}

static struct rdma_cm_id *id_on(struct rdma_event_channel *channel, enum rdma_port_space space)
{
	struct rdma_cm_id *id;
	MUST(!rdma_create_id(channel, &id, pattern, space));
	return keep(id);
}

// Each identifier has its own channel, so the order of two ends' events does not matter.
static struct rdma_cm_id *new_id(enum rdma_port_space space)
{
	return id_on(new_channel(), space);
}

static struct rdma_cm_id *bound(enum rdma_port_space space, struct in_addr ip)
{
	struct rdma_cm_id *id = new_id(space);
	MUST(!rdma_bind_addr(id, AT(ip, 0)));
	return id;
}

static struct rdma_cm_id *listening(enum rdma_port_space space)
{
	struct rdma_cm_id *id = bound(space, own);
	MUST(!rdma_listen(id, 8));
	return id;
}

static const char *described_data(const uint8_t *data, int len)
{
	int given = 0, zeros = 0;
	while (given < len && data[given] == pattern[given])
		given++;
	while (given + zeros < len && !data[given + zeros])
		zeros++;
	return data ? text("%d bytes with %d given and %d zeros", len, given, zeros) : "no data";
}

static const char *described(const struct rdma_cm_event *event)
{
	if (!event)
		return "no event";
	const struct rdma_conn_param *conn = &event->param.conn;
	const struct rdma_ud_param *ud = &event->param.ud;
	const char *head = text("%s %s", rdma_event_str(event->event) + strlen("RDMA_CM_EVENT_"),
		event->status < 0 ? text("-%s", error_name(-event->status)) : text("%d", event->status));
	const char *data = described_data(conn->private_data, conn->private_data_len);
	if (event->id->ps == RDMA_PS_UDP && ud->qp_num)
		return text("%s, %s, QPN %x, Q_Key %x, port %d, SL %d, rate %d, global %d", head, data, ud->qp_num,
			ud->qkey, ud->ah_attr.port_num, ud->ah_attr.sl, ud->ah_attr.static_rate, ud->ah_attr.is_global);
	if (event->id->ps == RDMA_PS_TCP && conn->qp_num)
		return text("%s, %s, serves %d, starts %d, flow control %d, retries %d and %d, SRQ %d", head, data,
			conn->responder_resources, conn->initiator_depth, conn->flow_control, conn->retry_count,
			conn->rnr_retry_count, conn->srq);
	return conn->private_data ? text("%s, %s", head, data) : head;
}

static struct rdma_cm_event *next_event(struct rdma_cm_id *id, int timeout_ms)
{
	struct rdma_cm_event *event;
	set_blocking(id->channel->fd, false);
	return is_readable(id->channel->fd, timeout_ms) && !rdma_get_cm_event(id->channel, &event) ? event : NULL;
}

// Takes the next event from an identifier's channel, and prints it if `name` is given. Returns the
// identifier that the event concerns.
static struct rdma_cm_id *hear(const char *name, struct rdma_cm_id *id)
{
	struct rdma_cm_event *event = next_event(id, PATIENCE_MS);
	if (name)
		say(name, described(event));
	else
		MUST(event && !event->status);
	if (!event)
		return NULL;
	id = event->event == RDMA_CM_EVENT_CONNECT_REQUEST ? keep(event->id) : event->id;
	MUST(!rdma_ack_cm_event(event));
	return id;
}

static void hear_nothing(const char *name, struct rdma_cm_id *id)
{
	struct rdma_cm_event *event = next_event(id, QUIET_MS);
	say(name, described(event));
	MUST(!event || !rdma_ack_cm_event(event));
}

// Makes an identifier that is ready to connect to the port number of `server`.
static struct rdma_cm_id *routed_to(struct rdma_cm_id *server)
{
	struct rdma_cm_id *id = new_id(server->ps);
	MUST(!rdma_resolve_addr(id, NULL, AT(own, rdma_get_src_port(server)), PATIENCE_MS) && hear(NULL, id));
	MUST(!rdma_resolve_route(id, PATIENCE_MS) && hear(NULL, id));
	return id;
}

static struct rdma_cm_id *with_qp(struct rdma_cm_id *id)
{
	MUST(id && !rdma_create_qp(id, NULL, &(struct ibv_qp_init_attr){.cap = {4, 4, 1, 1, 0}, .qp_type = id->qp_type}));
	return id;
}

static const char *qp_state(struct rdma_cm_id *id)
{
	struct ibv_qp_attr attr;
	MUST(!ibv_query_qp(id->qp, &attr, IBV_QP_STATE, &(struct ibv_qp_init_attr){0}));
	return state_names[attr.qp_state];
}

// Parameters with `len` bytes of private data. They name a queue pair that does not exist, which is
// enough for a handshake. Its number is new, as a connection manager refuses one that is in use.
static struct rdma_conn_param *offer(int len)
{
	static struct rdma_conn_param param;
	static uint32_t qpn = 0x10000;
	param = (struct rdma_conn_param){pattern, len, 1, 1, 0, 7, 7, 0, qpn++};
	return &param;
}

// Connects `client`, and returns the identifier that the listener gets for it.
static struct rdma_cm_id *requested(struct rdma_cm_id *client, struct rdma_cm_id *listener)
{
	MUST(!rdma_connect(client, offer(0)));
	return hear(NULL, listener);
}

// Waits until a REJ has reached an identifier, without taking an event. The attributes of its queue
// pair are then no longer to be had.
static void await_rej(struct rdma_cm_id *id)
{
	struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT};
	for (int mask, ms = 0; ms < PATIENCE_MS && !rdma_init_qp_attr(id, &attr, &mask); ms += 10)
		usleep(10000);
}
