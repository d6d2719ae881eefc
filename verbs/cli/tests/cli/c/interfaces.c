/* Opens every device in one process, and says of each whether its port is active. */

#include <infiniband/verbs.h>
#include <stdio.h>

int main(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);

	for (; devices && *devices; devices++) {
		struct ibv_context *context = ibv_open_device(*devices);
		struct ibv_port_attr port;
		int active = context && ibv_alloc_pd(context) && !ibv_query_port(context, 1, &port) &&
			     port.state == IBV_PORT_ACTIVE;

		printf("%s %s\n", ibv_get_device_name(*devices), active ? "active" : "failed");
	}
	return 0;
}
