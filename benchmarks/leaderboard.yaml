# A row is `metashot run`, or `metashot sweep` if it has a sweep key, with the table's settings and
# then its own. $NAME is a source, and "$NAME 0 50 2" its first 50 images of every second class.
# @TABLE/ROW is that row's model. `against` names the row that its paired gain is over.

omniglot:
  page: leaderboard.md
  title: Omniglot, 20-way, four convolutions
  about: >
    From scratch, on the 423 test characters in four turns; 1,000 episodes. The aim is 97.6 / 99.3
    within an hour on two cores. The network has 32 to 256 filters, where the published one has 64, and
    mirrored characters are further training classes. Its settings come from short runs on the validation
    classes. `best` shares `one-view`'s weights, and lays the features of an image's eight turns and mirror images
    end to end. An earlier recipe, without either use of mirrors, scored 97.2 / 99.2.
  rows:
    one-view:
      recipe: omniglot-protonet-best
      settings: {data.source: $omniglot, features: null}
      published: 96.0 / 98.9; Relation Network, transductive, 97.6 / 99.1
    best:
      recipe: omniglot-protonet-best
      against: one-view
      settings:
        data.source: $omniglot
        backbone: {start: "@omniglot/one-view", frozen: true}
        train.steps: 0
        sweep: {search: grid, space: {features.turns: [4, 8]}}

cifar-fs:
  page: leaderboard.md
  title: CIFAR-FS, four convolutions
  about: >
    From scratch; 2,000 episodes. The aim is 64 / 79.5 within 90 minutes on two cores. `best` is
    self-distilled once and has 48 to 384 filters. The other two have 32 to 256, for about the arithmetic of the
    published 64, and were timed in bfloat16 on a quicker processor. At 1 shot on the validation classes, the
    rows score 57.4, 59.2 and 54.7, which makes `best` the recipe.
  recipe: cifar-fs-protonet-best
  settings: {data.source: $cifar-fs}
  rows:
    short:
      settings:
        <<: &plain {backbone.width: 32, pretrain.distillations: 0}
        sweep: {search: grid, rungs: 1, space: {pretrain.steps: [2500, 5000]}}
    best:
      published: ProtoNet 55.5 / 72.0; distilled RFS 63.8 / 79.5
      settings:
        sweep: {search: grid, rungs: 1, space: {backbone.width: [32, 48]}}
    long:
      settings:
        <<: *plain
        pretrain: {steps: 15000, meta_batch: null, images: null}
        pretrain.augment: {crop: 4, jitter: 0.4, rotate: 10, stretch: 0.15}

fc100:
  page: leaderboard.md
  title: FC100, four convolutions
  about: From scratch; 2,000 episodes. Nothing but the checkpoint was chosen on FC100.
  rows:
    best:
      recipe: fc100-protonet-best
      settings: {data.source: $cifar-fs}
      published: ProtoNet 35.3 / 48.6; distilled RFS 40.3 / 54.1

cifar-fs-pretrained:
  page: leaderboard.md
  title: CIFAR-FS, pretrained weights
  about: >
    2,000 episodes on 60 images of each test class, enlarged to 224 px. The aim is 92.5 / 97.0. Only the
    rows marked N use class names. The weights have seen images of these classes, and the first two
    rows run in bfloat16.
  rows:
    dinov2-base:
      recipe: cifar-fs-auto-pretrained
      settings: {data.source: $cifar-fs 0 60 1, backbone.precision: bfloat16}
      published: P>M>F, ImageNet-21k ViT-B, 92.3 / 96.7
    clip-tip-adapter:
      recipe: cifar-fs-tip-adapter-pretrained
      settings: {data.source: $cifar-fs 0 60 1, backbone.precision: bfloat16}
    clip-and-dinov2-small:
      recipe: cifar-fs-tip-adapter-best
      settings:
        data.source: $cifar-fs 0 60 1
        sweep: {search: grid, space: {method.alpha: [1, 3, 10, 30, 100], method.beta: [1, 2.5, 5.5]}}

eurosat:
  page: leaderboard.md
  title: EuroSAT, pretrained weights
  about: >
    1,000 episodes on 100 images of each class. The aim is 75 / 92, with nothing tuned on EuroSAT.
    Unlike the published set-up, nothing is meta-trained on miniImageNet or fine-tuned, the weights
    have seen far more data, and the images are a sample. No setting was searched on EuroSAT, but
    four set-ups have been scored on it: these three and the default below. The quarter turns were
    chosen in the knowledge that the images are aerial. The best inductive one is 0.2 short at 5 shots.
  settings: &sample
    data.source: $eurosat 0 100 1
    protocol: {shots: [1, 5], episodes: 1000}
  rows:
    three-backbones:
      recipe: eurosat-auto-best
      published: StyleAdv, fine-tuned, 74.9 / 90.1 with ViT-S; 72.9 / 91.6 with ResNet-10
    dino-turned: {recipe: eurosat-auto-turned}
    dino-turned-pt-map: {recipe: eurosat-auto-turned, settings: {method.name: pt-map}}

default:
  page: leaderboard.md
  title: The default model of `predict`
  about: >
    Against cosine nearest centroid on the same frozen DINOv2-small; 1,000 episodes. The images are
    50 of each CIFAR-FS test class, the 12 test classes among CUB's first 50 at 128 px, 100 of each
    EuroSAT class, and every tenth Omniglot test character. Its settings were chosen on the validation
    classes of the three that have any, but these scores are its third on the test classes: the
    first trailed the centroid by 0.2 on CIFAR-FS, and the second gained 2.9 on average at 5 shots.
  recipe: eurosat-auto
  settings: *sample
  rows:
    cifar-fs-centroid:
      settings:
        <<:
          - &cifar {data.source: $cifar-fs 0 50 1, data.split: cifar-fs, data.size: 32}
          - &centroid {features.layers: null, backbone.others: null, method.name: protonet, method.normalize: true}
    cifar-fs: {settings: *cifar, against: cifar-fs-centroid}
    cub-centroid:
      settings:
        <<: [&cub {data.source: $cub, data.split: cub, data.size: 128}, *centroid]
    cub: {settings: *cub, against: cub-centroid}
    eurosat-centroid: {settings: *centroid}
    eurosat: {against: eurosat-centroid}
    omniglot-centroid:
      settings:
        <<:
          - &omniglot {data.source: $omniglot 0 20 10, data.split: omniglot, data.size: 105, data.rotations: false}
          - *centroid
    omniglot: {settings: *omniglot, against: omniglot-centroid}

clip:
  page: leaderboard.md
  title: CLIP on EuroSAT, 10-way 16-shot
  about: >
    ViT-B/32 in bfloat16; three episodes of 84 queries a class, from 100 images of each. All settings
    are the papers', but for Tip-Adapter-F's 100 whole-batch steps. The prompt is "a photo of a NAME.", and the names are the folders'. The published
    figures are with ResNet-50 and a prompt written for EuroSAT.
  settings:
    data.source: $eurosat 0 100 1
    backbone.precision: bfloat16
    protocol: {queries: 84, episodes: 3}
  against: zero-shot
  rows:
    zero-shot: {recipe: eurosat-clip-zero-shot, published: "37.5"}
    tip-adapter: {recipe: eurosat-tip-adapter, published: "70.5"}
    tip-adapter-f: {recipe: eurosat-tip-adapter, settings: {method.steps: 100}, published: "84.5"}
    coop: {recipe: eurosat-coop}

pretraining:
  page: gains.md
  title: Pre-training
  about: >
    CIFAR-FS; Conv4 with 32 filters, 1,000 steps of 128 images, scored by cosine nearest centroid. So short
    a run underfits, which counts against every regulariser.
  recipe: cifar-fs-baseline
  settings: &pretraining
    data.source: $cifar-fs
    backbone: {width: 32, precision: mixed, frozen: true}
    method: {name: protonet, normalize: true}
    pretrain: {steps: 1000, meta_batch: 1, images: 128, validate_every: 1000}
    protocol: {shots: [1, 5], episodes: 1000}
  against: plain
  rows:
    plain: {}
    cosine-head: {settings: {pretrain.head: cosine}}
    mixup: {settings: {pretrain.mixup: 0.2}}
    cutmix: {settings: {pretrain.cutmix: 1}}
    self-distillation: {settings: {pretrain.distillations: 1}}
    rotation: {settings: {pretrain.rotation: 1}}
    contrastive: {settings: {pretrain.contrastive: 0.5}}

sharing:
  page: gains.md
  title: Several sources
  about: >
    The same for 600 steps, on CIFAR-FS and half of Omniglot together at 32 px, at 1 shot. The scores are CIFAR-FS's and
    then Omniglot's. Soft sharing and cross-stitch have twice the features.
  recipe: cifar-fs-baseline
  settings:
    <<: *pretraining
    data.split: [cifar-fs, omniglot]
    data.source: [$cifar-fs, $omniglot 0 20 2]
    pretrain: {steps: 600, meta_batch: 1, images: 128, validate_every: 600, augment: {flip: false}}
    protocol: {shots: 1, episodes: 1000}
  against: one-head
  rows:
    one-head: {}
    hard: {settings: {pretrain.sharing: hard}}
    soft: {settings: {pretrain.sharing: soft}}
    cross-stitch: {settings: {pretrain.sharing: cross-stitch}}

adversarial:
  page: gains.md
  title: Domain-adversarial training
  about: >
    Trained on CIFAR-FS as above. The scores are CIFAR-FS's and then those of 100 images of each
    EuroSAT class, at 5 shots. The unlabelled target images are another 100 of each.
  recipe: cifar-fs-baseline
  settings:
    <<: *pretraining
    data.source: [$cifar-fs, $eurosat 0 100 1]
    data.split: [cifar-fs, eurosat]
    protocol: {shots: 5, episodes: 1000}
  against: plain
  rows:
    plain: {}
    dann: {settings: {pretrain.target: $eurosat 100 200 1}}

features:
  page: gains.md
  title: Feature transforms
  about: >
    CIFAR-FS; Euclidean nearest centroid on a frozen Conv4 with 32 filters and three poolings, which
    is pre-trained for 3,000 steps. The adapter and the attention are meta-trained for 500 steps, on unit
    features.
  recipe: cifar-fs-baseline
  settings: &frozen
    data.source: $cifar-fs
    backbone: {start: "@backbone/conv4", frozen: true}
    method.name: protonet
    pretrain: null
    protocol: {shots: [1, 5], episodes: 500}
  against: plain
  rows:
    plain: {}
    l2: {settings: {features.transforms: l2}}
    centre-l2: {settings: {features.transforms: centre l2}, against: l2}
    power-l2: {settings: {features.transforms: power l2}, against: l2}
    whiten-l2: {settings: {features.transforms: whiten l2}, against: l2}
    layers: {settings: {features.transforms: l2, features.layers: [3]}, against: l2}
    views: {settings: {features.transforms: l2, features.views: 2}, against: l2}
    adapter:
      against: l2
      settings:
        <<: &learnt {method.scale: 10, train: {steps: 500, ways: 20, queries: 5, val_episodes: 200}}
        features.transforms: l2 adapter l2
    attention: {against: l2, settings: {<<: *learnt, features.transforms: l2 attention l2}}

transfer:
  page: gains.md
  title: Transfer methods
  about: >
    On that backbone, with their recipes' settings, over cosine nearest centroid; 200 episodes. The
    backbone was pre-trained with a linear head, also for Baseline++, and is not distilled for RFS.
  settings:
    data.source: $cifar-fs
    backbone.start: "@backbone/conv4"
    pretrain: null
    protocol: {shots: [1, 5], episodes: 200}
  against: centroid
  rows:
    centroid: {recipe: cifar-fs-baseline, settings: {method.name: protonet, method.normalize: true}}
    baseline: {recipe: cifar-fs-baseline}
    baseline++: {recipe: cifar-fs-baseline++}
    simpleshot: {recipe: cifar-fs-simpleshot}
    knn: {recipe: cifar-fs-knn}
    rfs: {recipe: cifar-fs-rfs}
    aggregate: {recipe: cifar-fs-aggregate}
    meta-baseline: {recipe: cifar-fs-meta-baseline}
    finetune: {recipe: cifar-fs-finetune}
    pmf: {recipe: cifar-fs-pmf}

augmenters:
  page: gains.md
  title: Support augmenters
  about: Logistic regression (`rfs`) on that backbone's unit features; 300 episodes.
  recipe: cifar-fs-rfs
  settings:
    <<: *frozen
    method.name: rfs
    protocol: {shots: [1, 5], episodes: 300}
  against: plain
  rows:
    plain: {}
    noise: {settings: {augmenter.name: noise}}
    smote: {settings: {augmenter.name: smote}}
    deepsmote: {settings: {augmenter.name: deepsmote}}
    delta-encoder: {settings: {augmenter.name: delta-encoder}}
    vae: {settings: {augmenter.name: vae}}
    gan: {settings: {augmenter.name: gan}}
    diffusion: {settings: {augmenter.name: diffusion}}
    powered: {settings: {features.transforms: power}}
    distribution-calibration:
      against: powered
      settings: {features.transforms: power, augmenter.name: distribution-calibration}

semantics:
  page: gains.md
  title: Class semantics
  about: >
    CUB's first 50 classes (25 train, 13 validate, 12 test) with their 312 attributes, on a frozen
    ImageNet ResNet-18 at 128 px, which has seen such birds. Modulation trains a linear adapter for 300
    steps. Random vectors gain as much as true ones, so in training alone the semantics add nothing
    here. `swept` is the winner of `metashot sweep cub-semantic-modulation`.
  recipe: cub-semantic-modulation
  settings:
    data.source: $cub
    semantics.source: $attributes
    protocol: {shots: [1, 5], episodes: 1000}
  against: no-synthesis
  rows:
    no-synthesis: {settings: {method.ablation: no-synthesis}}
    full: {}
    no-alignment: {settings: {method.ablation: no-alignment}}
    no-weighting: {settings: {method.ablation: no-weighting}}
    random-vectors: {settings: {method.ablation: random-vectors}}
    at-test: {settings: {method.at_test: true}}
    swept: {settings: {sweep.rungs: 1}}
    zero-shot-protonet: {recipe: cub-zero-shot-protonet}
    rfs-on-layers:
      recipe: cub-zero-shot-protonet
      settings:
        <<: &layers {method.name: rfs, train.steps: 0, features.layers: [2, 3, 4]}
        semantics.source: null
    trinet:
      recipe: cub-zero-shot-protonet
      against: rfs-on-layers
      settings: {<<: *layers, augmenter.name: trinet}

backbone:
  recipe: cifar-fs-baseline
  rows:
    conv4:
      settings:
        <<: *pretraining
        backbone: {width: 32, poolings: 3, precision: mixed, frozen: true}
        pretrain: {steps: 3000, meta_batch: 1, images: 128, validate_every: 1000}

methods:
  page: leaderboard.md
  title: Every method, on one backbone
  about: >
    CIFAR-FS, 1-shot, 300 episodes. Each starts from the same Conv4 of 32 filters, pre-trained for
    3,000 steps, whose seconds are counted in. It may then meta-train for 400 tasks of 6 queries a class, or
    ten times as many on frozen features. A sweep of up to three trials on 100 validation episodes chose the
    setting that is shown. So small a budget favours methods that add few weights: `mann` stays at chance,
    though it learns [in more](results.md#methods-on-a-short-budget). With one shot `knn` is the centroid, and with no
    unlabelled images `semi-protonet` is `protonet`. Published figures are with the papers' own backbones and
    budgets. The CLIP methods are above.
  ranked: true
  settings:
    data: {source: $cifar-fs, split: cifar-fs, size: 32}
    backbone.start: "@backbone/conv4"
    baselines: []
    pretrain: null
    protocol: {name: standard, shots: 1, queries: 15, episodes: 300}
    train: {ways: null, shots: null, queries: 6, val_episodes: 100, validate_every: null}
    sweep.trials: 3
  against: centroid
  rows:
    centroid:
      recipe: cifar-fs-baseline
      settings: {method.name: protonet, backbone.frozen: true}
    protonet:
      recipe: cifar-fs-protonet-short
      published: "55.5"
      settings: &trained
        train: {steps: 100, meta_batch: 4}
        sweep.space.train.lr: {grid: [0.0003, 0.003]}
        sweep.rungs: 1
    semi-protonet: {recipe: cifar-fs-protonet-short, settings: {<<: *trained, method.name: semi-protonet}}
    siamese: {recipe: omniglot-siamese, settings: *trained}
    matching: {recipe: omniglot-matching, settings: *trained}
    relation:
      recipe: omniglot-relation
      published: "55.0"
      settings:
        <<: &cached {<<: *trained, train: {steps: 250, meta_batch: 16}}
        backbone.frozen: true
        train.augment: null
    deepemd: {recipe: cifar-fs-deepemd, settings: *trained}
    frn: {recipe: cifar-fs-frn, settings: *trained}
    dn4: {recipe: cifar-fs-dn4, settings: *trained}
    feat: {recipe: cifar-fs-feat, settings: *trained}
    shot-free: {recipe: cifar-fs-shot-free, settings: *trained, published: "55.1"}
    maml: {recipe: omniglot-maml-short, settings: &inner {<<: *trained, method.inner_lr: 0.03}, published: "58.9, transductive"}
    fomaml: {recipe: omniglot-maml-short, settings: {<<: *inner, method.name: fomaml}}
    maml++: {recipe: omniglot-maml++, settings: *inner}
    meta-sgd: {recipe: omniglot-meta-sgd, settings: &three {<<: *inner, method.inner_steps: 3}}
    anil: {recipe: omniglot-anil, settings: *inner}
    imaml: {recipe: omniglot-imaml, settings: *inner}
    mt-net: {recipe: omniglot-mt-net, settings: *three}
    lstm-learner: {recipe: omniglot-lstm-learner, settings: *trained}
    reptile:
      recipe: omniglot-reptile
      settings:
        <<: *trained
        method.inner_lr: 0.001
        train: {steps: 100, meta_batch: 4, shots: 6, queries: 1}
        sweep.space.train.lr: {grid: [0.1, 1]}
    r2d2: {recipe: omniglot-r2d2, settings: *trained, published: "65.3, 512 filters"}
    leo: {recipe: omniglot-leo, settings: *cached}
    mann:
      recipe: omniglot-mann
      settings:
        <<: *cached
        train: {steps: 430, meta_batch: 32, queries: 1}
        sweep.space.train.lr: {grid: [0.003, 0.01]}
    memory-matching: {recipe: omniglot-memory-matching, settings: *trained}
    tpn: {recipe: omniglot-tpn, settings: {<<: *trained, method.alpha: 0.7}}
    label-propagation: {recipe: cifar-fs-label-propagation}
    pt-map: {recipe: cifar-fs-pt-map, published: "87.7, WRN-28-10"}
    tim: {recipe: cifar-fs-tim}
    alpha-tim: {recipe: cifar-fs-alpha-tim}
    laplacian-shot: {recipe: cifar-fs-laplacian-shot}
    bd-cspn: {recipe: cifar-fs-bd-cspn}
    baseline: {recipe: cifar-fs-baseline}
    baseline++: {recipe: cifar-fs-baseline++}
    simpleshot: {recipe: cifar-fs-simpleshot}
    knn: {recipe: cifar-fs-knn}
    rfs: {recipe: cifar-fs-rfs, published: "62.7"}
    aggregate: {recipe: cifar-fs-aggregate}
    auto: {recipe: cifar-fs-aggregate, settings: {method.name: auto}}
    meta-baseline: {recipe: cifar-fs-meta-baseline, settings: *trained}
    finetune: {recipe: cifar-fs-finetune}
    pmf: {recipe: cifar-fs-pmf, settings: *trained, published: "81.1, DINO ViT-S"}
    zero-shot-protonet:
      recipe: cifar-fs-baseline
      settings:
        <<: *cached
        method.name: zero-shot-protonet
        backbone.frozen: true
        semantics.source: &names clip:ViT-B-32.openai
    semantic-modulation:
      recipe: cifar-fs-protonet-short
      settings: {<<: *trained, method.name: semantic-modulation, semantics.source: *names}
