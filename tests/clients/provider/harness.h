/* Two or more endpoints in one process, each with a domain of its own, and checks that abort. */
#pragma once

#include <dirent.h>
#include <poll.h>
#include <pthread.h>
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_trigger.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define EQUAL(actual, expected) equal((long)(actual), (long)(expected), #actual, __FILE__, __LINE__)
#define OK(call) EQUAL(call, 0)
#define TRUE(condition) EQUAL(!!(condition), 1)

static inline void equal(long actual, long expected, const char *what, const char *file, int line)
{
	if (actual != expected) {
		fprintf(stderr, "%s:%d: %s is %ld, not %ld\n", file, line, what, actual, expected);
		abort();
	}
}

struct node {
	/* Chosen before `open_node`; zero leaves the choice to the provider. */
	uint64_t caps, cq_binding, orders;
	uint32_t addr_format;
	enum fi_threading threading;
	enum fi_progress progress;
	enum fi_wait_obj wait_obj;
	enum fi_cq_format format;
	const char *service, *domain_name, *auth_key;
	int closes_patiently, mr_mode;

	struct fi_info *info;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_wait *wait_set;
	struct fid_av *av;
	struct fid_cq *cq;
	struct fid_cntr *cntr;
	struct fid_ep *ep;
};

static inline struct fi_info *hints_for(const struct node *node)
{
	struct fi_info *hints = fi_allocinfo();
	hints->fabric_attr->prov_name = strdup("tagwire");
	hints->caps = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | node->caps;
	hints->tx_attr->msg_order = node->orders;
	hints->addr_format = node->addr_format;
	hints->domain_attr->threading = node->threading;
	hints->domain_attr->data_progress = node->progress;
	hints->domain_attr->mr_mode = node->mr_mode;
	hints->domain_attr->name = node->domain_name ? strdup(node->domain_name) : NULL;
	hints->ep_attr->auth_key = node->auth_key ? (uint8_t *)strdup(node->auth_key) : NULL;
	hints->ep_attr->auth_key_size = strlen(node->auth_key ?: "");
	return hints;
}

/* Gives a node with a domain its own queue, counter and endpoint. */
static inline void open_endpoint(struct node *node)
{
	struct fi_cq_attr cq = {.size = 1, .format = node->format ?: FI_CQ_FORMAT_TAGGED,
				.wait_obj = node->wait_obj, .wait_set = node->wait_set};
	struct fi_cntr_attr cntr = {.wait_obj = FI_WAIT_UNSPEC};
	OK(fi_cq_open(node->domain, &cq, &node->cq, node));
	OK(fi_cntr_open(node->domain, &cntr, &node->cntr, NULL));
	OK(fi_endpoint(node->domain, node->info, &node->ep, NULL));
	OK(fi_ep_bind(node->ep, &node->av->fid, 0));
	OK(fi_ep_bind(node->ep, &node->cq->fid, FI_TRANSMIT | FI_RECV | node->cq_binding));
	OK(fi_ep_bind(node->ep, &node->cntr->fid, FI_SEND | FI_WRITE | FI_READ));
	OK(fi_enable(node->ep));
}

static inline void close_endpoint(struct node *node)
{
	OK(fi_close(&node->ep->fid));
	OK(fi_close(&node->cntr->fid));
	OK(fi_close(&node->cq->fid));
	node->ep = NULL;
}

static inline void open_node(struct node *node)
{
	/* While one node closes, no thread runs the other, which may owe it an acknowledgement. */
	if (!node->closes_patiently)
		setenv("TAGWIRE_CLOSE_TIMEOUT", "20ms", 1);
	else
		unsetenv("TAGWIRE_CLOSE_TIMEOUT");
	struct fi_info *hints = hints_for(node);
	OK(fi_getinfo(FI_VERSION(1, 17), NULL, node->service, FI_SOURCE, hints, &node->info));
	fi_freeinfo(hints);
	OK(fi_fabric(node->info->fabric_attr, &node->fabric, NULL));
	OK(fi_domain(node->fabric, node->info, &node->domain, NULL));
	if (node->wait_obj == FI_WAIT_SET)
		OK(fi_wait_open(node->fabric, &(struct fi_wait_attr){FI_WAIT_FD}, &node->wait_set));
	OK(fi_av_open(node->domain, &(struct fi_av_attr){FI_AV_TABLE}, &node->av, NULL));
	open_endpoint(node);
}

static inline void close_node(struct node *node)
{
	close_endpoint(node);
	OK(fi_close(&node->av->fid));
	if (node->wait_set)
		OK(fi_close(&node->wait_set->fid));
	OK(fi_close(&node->domain->fid));
	OK(fi_close(&node->fabric->fid));
	fi_freeinfo(node->info);
}

/* Puts `other` in the address vector of `node`. */
static inline fi_addr_t introduce(struct node *node, struct node *other)
{
	char name[512];
	size_t len = sizeof name;
	fi_addr_t address;
	OK(fi_getname(&other->ep->fid, name, &len));
	EQUAL(fi_av_insert(node->av, name, 1, &address, 0, NULL), 1);
	return address;
}

/* Afterwards each is the other's address 0. */
static inline void open_pair(struct node *a, struct node *b)
{
	open_node(a);
	open_node(b);
	EQUAL(introduce(a, b), 0);
	EQUAL(introduce(b, a), 0);
}

static inline void progress(struct node *node)
{
	if (node)
		fi_cq_read(node->cq, NULL, 0);
}

/* Drives both, and returns the first answer of `node`'s queue other than "try again". */
static inline ssize_t next(struct node *node, struct node *other, void *entry, fi_addr_t *source)
{
	ssize_t result;
	while ((result = fi_cq_readfrom(node->cq, entry, 1, source)) == -FI_EAGAIN)
		progress(other);
	return result;
}

static inline struct fi_cq_tagged_entry completion(struct node *node, struct node *other)
{
	struct fi_cq_tagged_entry entry;
	EQUAL(next(node, other, &entry, NULL), 1);
	return entry;
}

static inline struct fi_cq_err_entry failure(struct node *node, struct node *other)
{
	/* Newer entries are longer, and an application of this version has no room for the rest. */
	struct { struct fi_cq_err_entry entry; long guard; } room = {.guard = 42};
	EQUAL(next(node, other, &room.entry, NULL), -FI_EAVAIL);
	room.entry = (struct fi_cq_err_entry){0};
	EQUAL(fi_cq_readerr(node->cq, &room.entry, 0), 1);
	EQUAL(room.guard, 42);
	return room.entry;
}

#define RETRY(call, a, b) do { \
		ssize_t result; \
		while ((result = (call)) == -FI_EAGAIN) \
			progress(a), progress(b); \
		equal(result, 0, #call, __FILE__, __LINE__); \
	} while (0)

/* Passes an empty message, and returns where its receiver says that it came from. */
static inline fi_addr_t source_of_message(struct node *from, fi_addr_t destination, struct node *to)
{
	struct fi_cq_tagged_entry entry;
	fi_addr_t source;
	OK(fi_recv(to->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, NULL));
	RETRY(fi_inject(from->ep, NULL, 0, destination), from, to);
	EQUAL(next(to, from, &entry, &source), 1);
	return source;
}

/* Lets peers read and write memory, under key 1. */
static inline struct fid_mr *expose(struct node *node, void *start, size_t len)
{
	struct fid_mr *mr;
	OK(fi_mr_reg(node->domain, start, len, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, 1, 0, &mr, NULL));
	return mr;
}

static inline ssize_t peek(struct node *node, uint64_t tag, void *context, void *into, uint64_t flags)
{
	struct iovec iov = {into, 8};
	struct fi_msg_tagged msg = {&iov, NULL, !!into, FI_ADDR_UNSPEC, tag, 0, context};
	return fi_trecvmsg(node->ep, &msg, flags);
}

static inline double seconds(clockid_t clock)
{
	struct timespec time;
	OK(clock_gettime(clock, &time));
	return time.tv_sec + time.tv_nsec / 1e9;
}

static inline int open_descriptors(void)
{
	int count = 0;
	DIR *folder = opendir("/proc/self/fd");
	while (readdir(folder))
		count++;
	closedir(folder);
	return count;
}

/* Defines a test, which runs before `main` with two nodes that are not yet open. TEST in the
 * environment chooses tests by a part of their name. */
#define TEST(name) \
	static void name(struct node *a, struct node *b); \
	__attribute__((constructor)) static void run_##name(void) \
	{ \
		if (!strstr(#name, getenv("TEST") ?: "")) \
			return; \
		fprintf(stderr, "%s\n", #name); \
		struct node a = {0}, b = {0}; \
		name(&a, &b); \
		if (a.ep) \
			close_node(&a); \
		if (b.ep) \
			close_node(&b); \
	} \
	static void name(struct node *a, struct node *b)
