# RoboMIND's Franka and UR robots, whose cameras gave BGR. OpenCV expects that, so their JPEGs are right.
family: robomind
folders: "*h5_franka*|*h5_ur*"
raw_colours: bgr
encoded_colours: rgb
