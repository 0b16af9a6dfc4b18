// ibv_modify_qp and ibv_query_qp.

static const char *const attribute_names[] = {
	"STATE", "CUR_STATE", "EN_SQD_ASYNC_NOTIFY", "ACCESS_FLAGS", "PKEY_INDEX", "PORT", "QKEY", "AV",
	"PATH_MTU", "TIMEOUT", "RETRY_CNT", "RNR_RETRY", "RQ_PSN", "MAX_QP_RD_ATOMIC", "ALT_PATH",
	"MIN_RNR_TIMER", "SQ_PSN", "MAX_DEST_RD_ATOMIC", "PATH_MIG_STATE", "CAP", "DEST_QPN",
};

// Brings `a` from any state to `wanted`.
static void bring_to(enum ibv_qp_state wanted)
{
	MUST(!move(a, IBV_QPS_RESET));
	raise_to(a, wanted == IBV_QPS_ERR ? IBV_QPS_INIT : wanted == IBV_QPS_SQE ? IBV_QPS_RTS : wanted, a);
	if (wanted == IBV_QPS_ERR)
		MUST(!move(a, wanted));
	if (wanted == IBV_QPS_SQE) {
		struct ibv_wc wc;
		post(request(0, IBV_WR_SEND, &(struct ibv_sge){(uintptr_t)out, 8, ~mr->lkey}));
		MUST(poll_for(a->send_cq, &wc, PATIENCE_MS) == 1);
		// Linux learns of a state that the card has entered by itself only from a query.
		MUST(query(a).qp_state == wanted);
	}
	while (wanted == IBV_QPS_SQD && query(a).sq_draining)
		usleep(100);
}

// Tries a transition with the usual attributes, and then with each one removed or added.
static void transition(enum ibv_qp_state from, enum ibv_qp_state to)
{
	int usual = to == from + 1 ? required(a->qp_type, to) : IBV_QP_STATE;
	bring_to(from);
	for (int bit = -1; bit < (int)COUNT(attribute_names); bit++) {
		struct ibv_qp_attr attr = usual_attr(to, a->qp_num);
		attr.cur_qp_state = from;
		int flip = bit < 0 ? 0 : 1 << bit, error = ibv_modify_qp(a, &attr, usual ^ flip);
		const char *change = flip ? text(" %s %s", usual & flip ? "without" : "with", attribute_names[bit]) : "";
		say(text("%s %s to %s%s", type_names[a->qp_type], state_names[from], state_names[to], change),
		    error ? error_name(error) : state_names[query(a).qp_state]);
		if (!error)
			bring_to(from);
	}
}

static void transitions(void)
{
	for (size_t i = 0; i < COUNT(types); i++) {
		new_pair(types[i]);
		for (int from = IBV_QPS_RESET; from <= IBV_QPS_ERR; from++)
			// A failed send takes RC straight to the error state.
			for (int to = IBV_QPS_RESET; to <= IBV_QPS_ERR && (from != IBV_QPS_SQE || types[i] != IBV_QPT_RC); to++)
				transition(from, to);
	}
}

// Makes the usual step up to `to` with one value changed, and reports what a query then gives.
#define RANGE(to, extra, field, value) \
	do { \
		struct ibv_qp_attr attr = usual_attr(IBV_QPS_##to, a->qp_num); \
		bring_to(IBV_QPS_##to - 1); \
		attr.ah_attr.is_global = 1; \
		attr.field = value; \
		int error = ibv_modify_qp(a, &attr, required(IBV_QPT_RC, IBV_QPS_##to) | extra); \
		say(#field " = " #value, error ? error_name(error) : text("%u", query(a).field)); \
	} while (0)

static void ranges(void)
{
	new_pair(IBV_QPT_RC);
	RANGE(INIT, 0, qp_state, 99);
	RANGE(INIT, 0, port_num, 0);
	RANGE(INIT, 0, port_num, 3);
	RANGE(INIT, 0, pkey_index, 63);
	RANGE(INIT, 0, pkey_index, 64);
	RANGE(INIT, IBV_QP_RATE_LIMIT, rate_limit, 1);
	RANGE(RTR, 0, path_mtu, 0);
	RANGE(RTR, 0, path_mtu, IBV_MTU_256);
	RANGE(RTR, 0, path_mtu, IBV_MTU_4096);
	RANGE(RTR, 0, rq_psn, 0x1000005);
	RANGE(RTR, 0, max_dest_rd_atomic, 0);
	RANGE(RTR, 0, max_dest_rd_atomic, 3);
	RANGE(RTR, 0, max_dest_rd_atomic, 255);
	RANGE(RTR, 0, min_rnr_timer, 31);
	RANGE(RTR, 0, ah_attr.port_num, 0);
	RANGE(RTR, 0, ah_attr.port_num, 3);
	RANGE(RTR, 0, ah_attr.sl, 15);
	RANGE(RTR, 0, ah_attr.static_rate, IBV_RATE_2_5_GBPS);
	RANGE(RTR, 0, ah_attr.grh.sgid_index, 32);
	RANGE(RTR, 0, ah_attr.grh.flow_label, 0xfffff);
	RANGE(RTR, IBV_QP_ALT_PATH, alt_port_num, 3);
	RANGE(RTR, IBV_QP_ALT_PATH, alt_pkey_index, 64);
	RANGE(RTS, 0, sq_psn, 0x1000005);
	RANGE(RTS, 0, timeout, 31);
	RANGE(RTS, 0, retry_cnt, 7);
	RANGE(RTS, 0, rnr_retry, 7);
	RANGE(RTS, 0, max_rd_atomic, 0);
	RANGE(RTS, 0, max_rd_atomic, 128);
	RANGE(RTS, 0, max_rd_atomic, 129);
	RANGE(RTS, IBV_QP_CUR_STATE, cur_qp_state, IBV_QPS_INIT);
	RANGE(RTS, IBV_QP_CUR_STATE, cur_qp_state, 99);
}

static const char *path_text(const struct ibv_ah_attr *path)
{
	return text("dlid %d, sl %d, port %d, global %d, hops %d, class %d, flow %d, gid ends %d", path->dlid, path->sl,
		    path->port_num, path->is_global, path->grh.hop_limit, path->grh.traffic_class,
		    path->grh.flow_label, path->grh.dgid.raw[15]);
}

static void round_trips(void)
{
	for (size_t i = 0; i < COUNT(types); i++) {
		const char *name = type_names[types[i]];
		struct ibv_qp_attr attr = usual_attr(IBV_QPS_RTS, 0x4321);
		attr.ah_attr = (struct ibv_ah_attr){{.dgid.raw[15] = 9, 5, 0, 6, 7}, 0x99, 3, 0, 0, 1, 1};
		attr.alt_ah_attr.dlid = 0x98;
		struct ibv_qp_init_attr init = usual_init(types[i], new_cq(1)), got;
		init.qp_context = &init, init.sq_sig_all = 1;
		a = qp_from(init);
		MUST(!ibv_query_qp(a, &(struct ibv_qp_attr){0}, IBV_QP_CAP, &got));
		say(text("%s creation", name), text("type %d, same pointers %d", got.qp_type,
			got.qp_context == &init && got.send_cq == init.send_cq && got.recv_cq == init.recv_cq && !got.srq));
		say(text("%s sq_sig_all", name), text("%d", got.sq_sig_all));
		raise_with(a, IBV_QPS_RTS, attr);
		if (types[i] != IBV_QPT_UD)
			MUST(!ibv_modify_qp(a, &attr, IBV_QP_ALT_PATH));
		attr = query(a);
		say(name, text("state %d and %d, psn %d, pkey %d, port %d", attr.qp_state, a->state, attr.sq_psn,
			       attr.pkey_index, attr.port_num));
		if (types[i] == IBV_QPT_UD) {
			say("UD qkey", text("%x", attr.qkey));
			continue;
		}
		say(text("%s peer", name), text("qpn %x, psn %d, mtu %d, access %d, migration %d", attr.dest_qp_num,
			attr.rq_psn, attr.path_mtu, attr.qp_access_flags, attr.path_mig_state));
		say(text("%s path", name), path_text(&attr.ah_attr));
		say(text("%s alternate path", name), path_text(&attr.alt_ah_attr));
		if (types[i] == IBV_QPT_RC)
			say("RC retries", text("timeouts %d and %d, retries %d and %d, timer %d, reads %d and %d",
				attr.timeout, attr.alt_timeout, attr.retry_cnt, attr.rnr_retry, attr.min_rnr_timer,
				attr.max_rd_atomic, attr.max_dest_rd_atomic));
	}
}
