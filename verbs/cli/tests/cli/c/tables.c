/* Prints what the functions that need no device say, for every value and some beyond. */
#include <infiniband/verbs.h>
#include <stdio.h>

int main(void)
{
	for (int value = -2; value < 500; value++) {
		printf("%d: %s, %s, %s, %s\n", value, ibv_node_type_str(value), ibv_port_state_str(value),
		       ibv_event_type_str(value), ibv_wc_status_str(value));
		printf("%d: %d %d %d %d\n", value, ibv_rate_to_mult(value), mult_to_ibv_rate(value),
		       ibv_rate_to_mbps(value), mbps_to_ibv_rate(ibv_rate_to_mbps(value)));
	}
	return 0;
}
