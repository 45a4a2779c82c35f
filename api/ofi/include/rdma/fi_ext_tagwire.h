/* Checkpoints of a tagwire endpoint: commands for fi_control(&ep->fid, command, argument). */
#ifndef FI_EXT_TAGWIRE_H
#define FI_EXT_TAGWIRE_H

#include <rdma/fabric.h>

enum {
	/* Drains the links, and holds what is posted from now on. It makes progress, and gives
	 * -FI_EAGAIN until they have drained. It takes no argument. */
	FI_TAGWIRE_PAUSE = 0x74770001,
	/* Closes the devices of a paused endpoint, calls `save`, and opens new ones. fi_getname then
	 * gives its new name. The argument is a struct fi_tagwire_restart. */
	FI_TAGWIRE_RESTART,
	/* Tells the endpoint of a peer's new name. The argument is a struct fi_tagwire_moved. */
	FI_TAGWIRE_MOVED,
	/* Ends the pause. It takes no argument. */
	FI_TAGWIRE_RESUME,
};

struct fi_tagwire_restart {
	/* May be NULL. It must not call libfabric. */
	void (*save)(void *context);
	void *context;
};

struct fi_tagwire_moved {
	fi_addr_t peer;
	const void *name;
	size_t name_len;
};

#endif
