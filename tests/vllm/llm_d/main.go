// Command llm_d puts llm-d's indexer behind lines of JSON, for test_tier_events.py.
// Build it inside a checkout of llm-d-router, and name the program in LLM_D_INDEXER.
package main

import (
	"context"
	"encoding/json"
	"os"

	"github.com/llm-d/llm-d-router/pkg/kvcache"
	"github.com/llm-d/llm-d-router/pkg/kvcache/kvblock"
	"github.com/llm-d/llm-d-router/pkg/kvevents"
	"github.com/llm-d/llm-d-router/pkg/kvevents/engineadapter"
)

// A line is either one message of a replica, or a prompt to score.
type line struct {
	Topic   string
	Payload []byte
	Tokens  []uint32
	Model   string
	Salt    string
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func main() {
	ctx, input := context.Background(), json.NewDecoder(os.Stdin)
	var settings kvblock.TokenProcessorConfig
	must(0, input.Decode(&settings))
	hasher := must(kvblock.NewChunkedTokenDatabase(&settings))
	index := must(kvblock.NewIndex(ctx, nil))
	scorer := must(kvcache.NewKVBlockScorer(kvcache.DefaultKVBlockScorerConfig()))
	// One worker keeps the order in which the replicas' messages arrived.
	pool := kvevents.NewPool(&kvevents.Config{Concurrency: 1}, index, hasher, engineadapter.NewVLLMAdapter())
	pool.Start(ctx)
	for {
		var next line
		if input.Decode(&next) != nil {
			return
		}
		if next.Payload != nil {
			pool.AddTask(&kvevents.RawMessage{Topic: next.Topic, Payload: next.Payload})
			continue
		}
		extras := make([]*kvblock.BlockExtraFeatures, len(next.Tokens)/hasher.BlockSize())
		if next.Salt != "" {
			extras[0] = &kvblock.BlockExtraFeatures{MMHashes: []kvblock.MMHash{{Hash: next.Salt}}}
		}
		keys := must(hasher.TokensToKVBlockKeys(kvblock.EmptyBlockHash, next.Tokens, next.Model, extras))
		scores := must(scorer.Score(ctx, keys, must(index.Lookup(ctx, keys, nil))))
		must(0, json.NewEncoder(os.Stdout).Encode(scores))
	}
}
