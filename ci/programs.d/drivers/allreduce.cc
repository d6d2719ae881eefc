// Usage: allreduce RANK RANKS WORDS. Sums over Gloo's ibverbs transport, and checks every word.

#include <cstdio>
#include <cstdlib>
#include <vector>

#include <gloo/allreduce_ring.h>
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/file_store.h>
#include <gloo/transport/ibverbs/device.h>

int main(int, char **argv) {
    int rank = atoi(argv[1]), ranks = atoi(argv[2]), count = atoi(argv[3]);
    auto device = gloo::transport::ibverbs::CreateDevice({"xroce0", 1, 0});
    auto context = std::make_shared<gloo::rendezvous::Context>(rank, ranks);
    gloo::rendezvous::FileStore store(".");
    context->connectFullMesh(store, device);

    std::vector<int> words(count);
    for (int i = 0; i < count; i++) words[i] = i * (rank + 1);
    gloo::AllreduceRing<int> allreduce(context, {words.data()}, count);
    allreduce.run();
    for (int i = 0; i < count; i++) {
        if (words[i] != i * (ranks * (ranks + 1) / 2)) return fprintf(stderr, "word %d is %d\n", i, words[i]), 1;
    }

    // Gloo does not wait for its last notifications, and its destructors abort if one is still under way.
    store.set("over" + std::to_string(rank), {'.'});
    for (int other = 0; other < ranks; other++) store.get("over" + std::to_string(other));
    _Exit(0);
}
