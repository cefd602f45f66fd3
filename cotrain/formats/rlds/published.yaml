# What the files of Open X-Embodiment's datasets do not say, by the `name` in dataset_info.json. Rates and colours
# are quoted in messages and never applied, as a copy keeps its name when it is resampled or mended.
# Rates are as the any4lerobot project lists them, and swapped colours as it and rlds_dataset_mod do.
austin_buds_dataset: {fps: 20}
austin_sailor_dataset: {fps: 20}
austin_sirius_dataset: {fps: 20}
bc_z: {fps: 10}
berkeley_autolab_ur5: {fps: 5, bgr: [hand_image]}
berkeley_cable_routing: {fps: 10}
berkeley_fanuc_manipulation: {fps: 10, bgr: [image, wrist_image]}
bridge: {fps: 5, first_action_is_filler: true}
bridge_dataset: {fps: 5, first_action_is_filler: true}
bridge_orig: {fps: 5, first_action_is_filler: true}
cmu_stretch: {fps: 10}
dlr_edan_shared_control: {fps: 5}
dobbe: {fps: 3.75}
droid: {fps: 15}
droid_100: {fps: 15}
droid_101: {fps: 15}
fmb: {fps: 10, bgr: [image_side_1, image_side_2, image_wrist_1, image_wrist_2]}
fractal20220817_data: {fps: 3}
furniture_bench_dataset: {fps: 10}
iamlab_cmu_pickup_insert: {fps: 20}
jaco_play: {fps: 10}
kuka: {fps: 10}
language_table: {fps: 10}
nyu_franka_play_dataset: {fps: 3}
r2d2_faceblur: {fps: 15}
roboturk: {fps: 10}
stanford_hydra_dataset: {fps: 10, bgr: [image, wrist_image]}
taco_play: {fps: 15}
toto: {fps: 30}
ucsd_kitchen_dataset: {fps: 2}
utaustin_mutex: {fps: 20, bgr: [image, wrist_image]}
viola: {fps: 20}
